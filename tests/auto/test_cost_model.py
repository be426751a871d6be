"""The cost model follows the machine's parameters."""

import math
from dataclasses import replace

import pytest

import cinnpy as cn
from cinnpy.cost import model, processor
from cinnpy.cost.nests import Access, Dim, Nest, Plan, RegisterTile
from cinnpy.cost.processor import Processor

AVX2 = Processor(32, 16, 2, processor.TYPICAL_CACHES, 16)


def trace_on(monkeypatch, machine, fn, *shapes):
    monkeypatch.setattr(Processor, "of", lambda target: machine)
    inputs = [cn.placeholder(shape) for shape in shapes]
    return cn.auto_schedule(cn.lower("f", [*inputs, fn(*inputs)]))


def copying(rows, columns):
    accesses = Access((columns, 1), 4, held=1 << 23), Access((columns, 1), 4, writes=True, held=1 << 23)
    return Nest((Dim(rows), Dim(columns)), accesses, 0, 4)


def test_a_walk_across_memory_costs_more_than_one_along_it():
    nest, tile = copying(2048, 1024), RegisterTile(((1, 8),))
    along, across = (
        model.run_cycles(nest, Plan(tile, order), AVX2) for order in (((0, 2048), (1, 1024)), ((1, 1024), (0, 2048)))
    )
    assert across > 2 * along


def test_more_registers_give_a_larger_tile_of_results(monkeypatch):
    def accumulators(machine):
        s = trace_on(monkeypatch, machine, lambda a, b: a @ b, (768, 256), (256, 768))
        *_, rows, lanes = s._tree.sites["matmul"].loops
        return rows.stop.value * lanes.stop.value * 4 // machine.vector_bytes

    assert accumulators(AVX2) <= 14 < accumulators(replace(AVX2, vector_bytes=64, registers=32))


def test_a_larger_cache_holds_a_larger_panel(monkeypatch):
    def panel(second):
        machine = replace(AVX2, caches=(32 << 10, second, 32 << 20))
        (function,) = trace_on(monkeypatch, machine, lambda a, b: a @ b, (2048, 512), (512, 8192)).module.functions
        return max(4 * math.prod(buffer.shape) for buffer in function.temp_buffers)

    assert panel(256 << 10) <= 256 << 10 < panel(2 << 20) <= 2 << 20


@pytest.mark.parametrize(("rows", "is_split"), [(4, True), (4096, False)])
def test_a_sum_is_split_among_threads_only_if_its_results_are_few(monkeypatch, rows, is_split):
    s = trace_on(monkeypatch, replace(AVX2, threads=8), lambda a, b: a @ b, (rows, 60000), (60000, rows))
    assert any(loop.kind == "parallel" for site in s._tree.all_sites() for loop in site.loops)
    assert (s._tree.sites["matmul"].loops[0] is not s._tree.sites["matmul_rf"].loops[0]) == is_split


def test_typical_caches_stand_in_for_unknown_ones_and_say_so(monkeypatch, tmp_path, caplog):
    for number, (kind, size) in enumerate([("Data", "48K"), ("Instruction", "32K"), ("Unified", "2048K")]):
        (level := tmp_path / f"index{number}").mkdir()
        (level / "type").write_text(f"{kind}\n")
        (level / "size").write_text(f"{size}\n")
    monkeypatch.setattr(processor, "_CACHES", tmp_path)
    caplog.set_level("INFO", "cinnpy.auto")
    assert processor.host_caches.__wrapped__() == (48 << 10, 2 << 20, 2 << 20) and not caplog.text
    monkeypatch.setattr(processor, "_CACHES", tmp_path / "missing")
    assert processor.host_caches.__wrapped__() == processor.TYPICAL_CACHES
    assert "typical ones" in caplog.text


@pytest.mark.parametrize("second_level", [1024, 1280, 2048])
def test_a_right_operand_that_many_rows_read_is_packed_for_vectors_as_wide_as_a_line(monkeypatch, second_level):
    machine = Processor(64, 32, 2, (48 << 10, second_level << 10, 32 << 20), 64)
    assert "transform_layout" in str(trace_on(monkeypatch, machine, lambda a, b: a @ b, (512, 512), (512, 512)).trace)
