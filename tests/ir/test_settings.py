"""Each CINNPY_ variable, with values that are unusual or wrong."""

import os
from importlib import metadata

import pytest
from support.checks import raises
from support.runtime import add_module

import cinnpy as cn
from cinnpy import cli
from cinnpy.backends import cache
from cinnpy.backends.runtime import thread_count
from cinnpy.ir.verify.structure import is_verifying


@pytest.mark.parametrize(("name", "is_on"), [("CINNPY_CACHE", cache.is_on), ("CINNPY_VERIFY", is_verifying)])
def test_switches(monkeypatch, name, is_on):
    for text, expected in [("0", False), ("False", False), (" off", False), ("1", True), ("yes", True)]:
        monkeypatch.setenv(name, text)
        assert is_on() is expected
    monkeypatch.setenv(name, "")
    assert is_on() is (name == "CINNPY_CACHE")
    monkeypatch.setenv(name, "maybe")
    with pytest.warns(UserWarning, match=f"{name} must be 0 or 1, not 'maybe'"):
        assert is_on()


@pytest.mark.parametrize(
    "text", ["0", "-1", "2.5", "many", "1025", "\N{SUPERSCRIPT TWO}", "9" * 5000], ids=lambda x: x[:5]
)
def test_a_bad_number_of_threads(monkeypatch, text):
    monkeypatch.setattr(thread_count, "_count", None)
    monkeypatch.setenv("CINNPY_NUM_THREADS", text)
    with raises(cn.ArgumentError, "CINNPY_NUM_THREADS must be a whole number"):
        cn.get_num_threads()


def test_the_folder_for_dumps(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CINNPY_DUMP_IR", "~/dumps")
    add_module()
    assert list((tmp_path / "dumps").iterdir())
    for text in ("~nouser/x", os.devnull, "x" * 300):
        monkeypatch.setenv("CINNPY_DUMP_IR", text)
        with raises(cn.CinnError, "CINNPY_DUMP_IR"):
            add_module()


@pytest.mark.parametrize(
    "text", ["~nouser/x", os.devnull, "/" + "x" * 300, os.devnull + "/\udcff"], ids=lambda x: ascii(x[:12])
)
def test_the_command_explains_a_bad_cache_folder(monkeypatch, capsys, text):
    monkeypatch.setenv("CINNPY_CACHE_DIR", text)
    try:
        cli.main(["cache", "show"])
    except SystemExit as error:
        print(error.code)
    assert "CINNPY_CACHE_DIR" in capsys.readouterr().out


def test_the_command_gives_its_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"cinnpy {metadata.version('cinnpy')}\n"
