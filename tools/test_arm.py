"""Runs the CPU back end's tests on AArch64 Linux, under qemu-user: `make test-arm`. Any arguments replace the files.

It checks values. An emulator says nothing of speed, and keeps its host's stronger memory ordering.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "build" / "arm"
C_LIBRARY = Path("/usr/aarch64-linux-gnu/lib")
VERSION = "{}.{}".format(*sys.version_info)  # the host's, so that the host can compile the bytecode
PLATFORMS = ["manylinux2014_aarch64", *[f"manylinux_2_{minor}_aarch64" for minor in range(17, 37)]]
SUBJECTS = """threads llvm_vectors llvm_operators llvm_programs llvm_schedules arguments map operators reduction_steps
loop_steps placement_steps memory_steps prefetch tensorize low_precision"""
# The CUDA emulator would be compiled for the host, and the interpreter has no code that depends on the processor.
LEFT_OUT = ["cuda", "emulated", "interpreter"]
LEFT_OUT += ["sizes_itself_without_python"]  # links with the host's C compiler
LEFT_OUT += ["fork_while_other_threads"]  # qemu 7.2 itself aborts when the child of a threaded process starts a thread

PROCESSOR = "max,sve=off,pauth=off"  # it has the matrix and bfloat16 instructions
# LLVM learns the processor from this file, and qemu would show it the host's.
CPU_INFO = """\
processor\t: 0
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0c
CPU revision\t: 1
"""


def require(found, what):
    if not found:
        sys.exit(f"make test-arm needs {what}.")
    return found


def install(prefix):
    """Installs an AArch64 Python and the wheels, unless the same ones are there."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    packages, stamp = [*project["dependencies"], "pytest", "scipy"], prefix / "installed.txt"
    if stamp.exists() and stamp.read_text() == repr([VERSION, packages]):
        return
    micromamba = require(shutil.which("micromamba"), "micromamba on the PATH, to install an AArch64 Python")
    shutil.rmtree(prefix, ignore_errors=True)
    create = [micromamba, "create", "--yes", "--quiet", "--prefix", prefix, "--platform", "linux-aarch64"]
    subprocess.run([*create, "--channel", "conda-forge", f"python={VERSION}", "libstdcxx"], check=True)
    library = prefix / "lib" / f"python{VERSION}"
    subprocess.run([sys.executable, "-m", "compileall", "-qq", library], check=False)  # some files are not Python
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--only-binary=:all:"]
    pip += [f"--platform={platform}" for platform in PLATFORMS]
    subprocess.run([*pip, "--target", library / "site-packages", *packages], check=True)
    stamp.write_text(repr([VERSION, packages]))


def emulated_python(prefix, qemu):
    """A script that runs that Python. It is `sys.executable` there, so child processes are emulated too."""
    system = FOLDER / "system"  # qemu looks here first for each absolute path
    shutil.rmtree(system, ignore_errors=True)
    (system / "proc").mkdir(parents=True)
    (system / "proc" / "cpuinfo").write_text(CPU_INFO)
    (system / "lib").symlink_to(C_LIBRARY)
    (prefix / "lib" / f"python{VERSION}" / "site-packages" / "cinnpy.pth").write_text(f"{ROOT}\n")
    script = prefix / "bin" / "emulated-python"
    command = [qemu, "-cpu", PROCESSOR, "-L", system, "-0", script, prefix / "bin" / f"python{VERSION}"]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
    return script


def main(arguments):
    qemu = require(shutil.which("qemu-aarch64"), "qemu-aarch64 (Debian's package qemu-user)")
    require(C_LIBRARY.is_dir(), f"an AArch64 C library in {C_LIBRARY} (Debian's package libc6-arm64-cross)")
    install(FOLDER / "python")
    python = emulated_python(FOLDER / "python", qemu)
    host = "from cinnpy.backends.llvm.machine import Machine; print(Machine.host().cpu, Machine.host().triple)"
    subprocess.run([python, "-c", host], check=True)
    names = [f"test_{subject}.py" for subject in SUBJECTS.split()]
    files = [require(next((ROOT / "tests").rglob(name), None), f"{name} under tests/") for name in names]
    os.chdir(ROOT)
    selection = ["-m", "not gpu", "-k", f"not ({' or '.join(LEFT_OUT)})"]
    os.execv(python, [python, "-m", "pytest", *selection, *(arguments or files)])


if __name__ == "__main__":
    main(sys.argv[1:])
