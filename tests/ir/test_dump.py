"""CINNPY_DUMP_IR."""

from support.checks import blur, raises, refused, schedule

import cinnpy as cn
from cinnpy.ir.passes.pipeline import PASSES


def test_one_numbered_file_for_each_step_and_pass_and_then_the_code(monkeypatch, tmp_path):
    args = blur((3, 5))
    cn.build(schedule(*args))  # a kernel in the cache must not keep its passes from being shown
    folder = tmp_path / "new" / "dumps"
    monkeypatch.setenv("CINNPY_DUMP_IR", str(folder))
    s = schedule(*args)
    cn.build(s)
    y, x = s.get_loops("Y")
    s.vectorize(x, 4)
    with refused(s):
        s.split(y, [0, 0])
    kernel = cn.build(s)

    files = sorted(folder.iterdir())
    assert [int(path.name[:4]) for path in files] == list(range(len(files)))
    labels = [path.stem.removeprefix(f"{number:04}_f_") for number, path in enumerate(files)]
    step = labels.index("vectorize")
    assert labels[:2] == ["lower", "expand_blocks"] and "split" not in labels
    assert files[step].read_text() == f"# vectorize(x, 4)\n{s}\n"
    passes = [run.__name__ for run, targets in PASSES if "cpu" in targets]
    assert [label for label in labels[step:] if label in passes] == passes
    assert kernel.source.strip() in [path.read_text().strip() for path in files[labels.index(passes[-1], step) :]]
    for path in folder.glob("*.py"):
        compile(path.read_text(), path.name, "exec")


def test_nothing_is_overwritten_and_a_name_cannot_leave_the_folder(monkeypatch, tmp_path):
    (tmp_path / "0007_mine.txt").write_text("mine")
    monkeypatch.setenv("CINNPY_DUMP_IR", str(tmp_path))
    cn.lower("../up", blur())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0007_mine.txt", "0008____up_lower.py"]


def test_a_folder_that_cannot_be_made_is_named_and_the_step_is_not_taken(monkeypatch, tmp_path):
    s = schedule(*blur())
    before = s.module
    (tmp_path / "file").touch()
    monkeypatch.setenv("CINNPY_DUMP_IR", str(tmp_path / "file"))
    with raises(cn.CinnError, "CINNPY_DUMP_IR"):
        s.compute_inline("X")
    assert s.module is before and not len(s.trace)
