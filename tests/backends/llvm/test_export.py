"""Exported kernels, linked into C programs."""

import ctypes
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from support.llvm import parallel_for
from support.runtime import add_kernel, add_module, gather_module, matmul_schedule

import cinnpy as cn
from cinnpy.backends.llvm.codegen.core import emit_core
from cinnpy.backends.llvm.machine import Machine
from cinnpy.backends.llvm.runtime import loader, pool
from cinnpy.ir.passes.pipeline import lower_to_program

MAC = Machine("aarch64-apple-darwin23.0.0", "apple-m1", "")


def run_c(folder, body, compiler="gcc", language="c"):
    """Links every kernel in `folder` into a program, and gives the lines that it prints."""
    if shutil.which(compiler) is None:
        pytest.skip(f"needs {compiler}")
    includes = "".join(f'#include "{header.name}"\n' for header in folder.glob("*.h"))
    (folder / "main.c").write_text(f"#include <math.h>\n#include <stdio.h>\n{includes}{body}")
    flags = [
        "-Wall",
        "-Wextra",
        "-Werror",
        "-Wl,--fatal-warnings" if sys.platform == "linux" else "-Wl,-fatal_warnings",
    ]
    inputs = ["-x", language, "main.c", "-x", "none", *folder.glob("*.o")]
    subprocess.run([compiler, *flags, *inputs, "-pthread", "-lm", "-o", "main"], cwd=folder, check=True)
    done = subprocess.run([folder / "main"], env={"CINNPY_NUM_THREADS": "3"}, capture_output=True, check=True)
    return done.stdout.decode().splitlines()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("compiler", "language"), [("gcc", "c"), ("g++", "c++")])
def test_two_parallel_kernels_share_one_pool(tmp_path, compiler, language):
    assert cn.build(matmul_schedule()).export(tmp_path / "matmul") == [tmp_path / "matmul.o", tmp_path / "matmul.h"]
    s = cn.Schedule(add_module())
    s.parallel(s.get_loops("C")[0])
    cn.build(s).export(str(tmp_path / "add.o"))
    body = r"""
    enum { M = 9, K = 5, N = 100 };
    float a[M * K], b[K * N], c[M * N], d[M * N];
    int main(void) {
        for (int i = 0; i < M * K; i++) a[i] = i % 7;
        for (int i = 0; i < K * N; i++) b[i] = i % 5 + i % 3;
        int wrong = matmul(a, b, c, M, K, N);
        wrong |= add(c, c, d, M * N);
        for (int i = 0; i < M * N; i++) {
            float sum = 0;
            for (int r = 0; r < K; r++) sum += a[i / N * K + r] * b[r * N + i % N];
            wrong += d[i] != 2 * sum;
        }
        printf("%d\n", wrong);
        char line[256];
        FILE *status = fopen("/proc/self/status", "r");
        while (fgets(line, sizeof line, status)) if (sscanf(line, "Threads: %d", &wrong)) printf("%d\n", wrong);
    }"""
    assert run_c(tmp_path, body, compiler, language) == ["0", "3"]


def test_statuses_have_messages(tmp_path):
    cn.build(gather_module()).export(tmp_path / "gather")
    body = """
    int main(void) {
        float x[] = {1, 2, 3}, y[1];
        int64_t good[] = {-2}, bad[] = {3};
        puts(gather_message(gather(x, bad, y, 3, 1)));
        puts(gather_message(gather(x, good, y, 2, 1)));
        puts(gather_message(gather(x, good, y, 3, -1)));
        puts(gather_message(gather(x, good, y, 3, 1)));
        printf("%g", y[0]);
    }"""
    bad_index, too_short, negative, success, result = run_c(tmp_path, body)
    assert "X" in bad_index and "X" in too_short and "negative" in negative
    assert (success, result) == ("Success.", "5")


def test_scalars_strides_externs_and_awkward_names(tmp_path):
    n, shift = cn.Var("int64_t"), cn.Var("a b*/", "int8")
    scale, flag = cn.Var("größe", "float64"), cn.Var("int", "bool")
    X = cn.placeholder((n,), "float64", name='"\\??/\n', strided=True)
    base = cn.extern((1,), "float64", [], ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda out: None), name="asm")
    Y = cn.compute((2,), lambda i: cn.where(flag, cn.tan(X[i]) * scale + shift + base[0], 0.0), name="int")
    cn.build(cn.lower("tan", [shift, X, scale, flag, Y])).export(tmp_path / "odd")
    body = """
    static void hundred(double *out) { *out = 100; }
    int main(void) {
        double x[] = {0.5, 9, 1}, y[2];
        int status = tan_kernel(-3, x + 2, 2.0, true, y, 2, -2, (void (*)(void))hundred);
        printf("%d %d", status, fabs(y[0] - tan(1) * 2 - 97) + fabs(y[1] - tan(0.5) * 2 - 97) < 1e-9);
    }"""
    assert run_c(tmp_path, body) == ["0 1"]


def test_the_header_documents_the_arguments(tmp_path):
    header = add_kernel().export(tmp_path / "new" / "add.v2")[1]
    assert header.name == "add.v2.h"
    assert "int add(const float *A, const float *B, float *C, int64_t n);" in header.read_text()
    assert "C  output, float32[n]; may be the very same memory as A or B" in header.read_text()


def test_exporting_for_another_architecture(tmp_path):
    cpu, elf_machine = ("aarch64", 183) if Machine.host().is_x86 else ("haswell", 62)
    object_file, _ = cn.build(matmul_schedule(cn.Target("cpu", cpu))).export(tmp_path / "matmul")
    assert object_file.read_bytes()[:4] == b"\x7fELF" and object_file.read_bytes()[18] == elf_machine


def test_the_runtime_for_macos_calls_only_what_macos_has():
    posix = "atol clock_gettime fclose fopen free fscanf getenv malloc sched_yield usleep"
    called = set(re.findall(r"\bbl?\s+_(?!pthread_)(\w+)$", MAC.assembly(pool.runtime_ir(MAC)), re.MULTILINE))
    assert called - set(posix.split()) == {"sysctlbyname"}


@pytest.mark.skipif(sys.platform != "linux", reason="stands in for macOS")
def test_the_runtime_for_macos_asks_sysctl_for_its_number_of_threads():
    """Compiled for this host, with a stand-in for sysctlbyname."""

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int32), ctypes.POINTER(ctypes.c_size_t))
    def sysctlbyname(name, value, size):
        value[0] = 5 if (name, size[0]) == (b"hw.activecpu", 4) else 0
        return 0

    host = Machine.host()
    source = pool.runtime_ir(replace(host, triple=f"{host.triple.partition('-')[0]}-apple-darwin"))
    source = re.sub(r"@(sysctlbyname|getenv|fopen|pthread_atfork)\b", r"@stand_in.\1", source)
    nothing = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: None)
    stand_ins = {"sysctlbyname": sysctlbyname, "getenv": nothing, "fopen": nothing, "pthread_atfork": nothing}
    imports = {f"stand_in.{name}": ctypes.cast(each, ctypes.c_void_p).value for name, each in stand_ins.items()}
    library = loader.load(host.object_code(source, optimize=False), imports)
    runtime, done = library.address(pool.RUNTIME_SYMBOL), []
    parallel_for(1, done.append, runtime)  # one iteration starts no thread, so the code can be unloaded
    assert (done, ctypes.c_int32.from_address(runtime + 8 * pool.THREADS).value) == ([0], 5)


def test_narrow_arguments_of_an_extern_stage_follow_the_calling_convention():
    values = {"int8": -3, "uint8": 200, "int16": -300, "uint16": 40000, "bool": True}
    scalars, seen = [cn.Var(dtype, dtype) for dtype in values], []
    # The first eight are read as whole registers, and the others as they are declared.
    types = [ctypes.c_int32] * 5 + [ctypes.c_int64] * 3 + [ctypes.c_int8, ctypes.c_uint8, ctypes.c_void_p]
    function = ctypes.CFUNCTYPE(None, *types)(lambda *args: seen.extend(args))
    n = cn.Var("n")
    module = cn.lower("f", [*scalars, n, cn.extern((1,), "int8", [*scalars, n, n, n, *scalars[:2]], function)])
    cn.build(module)(*values.values(), 7)
    assert seen[:-1] == [*values.values(), 7, 7, 7, -3, 200]
    stores = re.findall(r"strb\s+w\d+, \[sp(?:, #(\d+))?\]", MAC.assembly(emit_core(lower_to_program(module), MAC)))
    assert sorted(stores) == ["", "1"]


def test_a_failed_export_changes_nothing(tmp_path):
    (tmp_path / "add.o").write_text("old")
    (tmp_path / "add.h").mkdir()
    for path in (tmp_path / "add", tmp_path):
        with pytest.raises(cn.ArgumentError, match=r"directory|folder"):
            add_kernel().export(path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["add.h", "add.o"]
    assert (tmp_path / "add.o").read_text() == "old"


@pytest.mark.skipif(not Machine.host().is_x86, reason="links x86 code")
@pytest.mark.parametrize(
    ("target", "features"),
    [
        ("haswell", ["avx2"]),
        ("alderlake", ["avxvnni"]),
        ("znver4", ["avx512vnni"]),
        ("sapphirerapids", ["amx-tile", "amx-int8"]),
    ],
)
def test_a_tensorized_kernel_asks_the_processor_before_it_runs(tmp_path, target, features):
    x, w = cn.placeholder((32, 512), "uint8"), cn.placeholder((512, 32), "int8")
    y = x.astype("int32") @ w.astype("int32")
    cn.build(cn.auto_schedule(cn.lower("product", [x, w, y], cn.Target(target)))).export(tmp_path / "product")
    body = """int main(void) {
        static uint8_t x[32 * 512] = {255}; static int8_t w[512 * 32] = {-128}; static int32_t y[32 * 32];
        int status = product(x, w, y);
        printf("%d %s", y[0], product_message(status));
    }"""
    expected = (
        f"0 This processor lacks {' or '.join(features)}." if Machine.host().lacks(features) else "-32640 Success."
    )
    assert run_c(tmp_path, body) == [expected]
