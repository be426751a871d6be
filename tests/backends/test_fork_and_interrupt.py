"""A fork or a Ctrl-C at any moment of a compile. A profile hook picks the moment, so nothing depends on timing."""

import faulthandler
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.runtime import output_of, start_python

import cinnpy as cn
from cinnpy.ir.support import locks

X = np.arange(6, dtype=np.float32)


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A job that a shell started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def in_fresh_process(case):
    """A failure may be a crash or a hang, and some cases need nothing to have been imported yet."""
    code = f"import faulthandler, runpy; faulthandler.enable(); runpy.run_path({__file__!r})[{case.__name__!r}]()"
    process = start_python(code, CINNPY_CACHE="0", CINNPY_VERIFY="0")
    try:
        return output_of(process)
    finally:
        process.kill()


def repeating():
    """A new function, whose bounds check needs isl."""
    return cn.jit(lambda x: cn.compute((6,), lambda i: x[cn.where(i < 3, 2 * i, i - 3)], cn.Var("dropped").name))


def works(function):
    return function(X).tolist() == [0, 2, 4, 0, 1, 2]


def at_each_call(hook, work):
    """Runs `work`, and tells `hook` of the file, function and event whenever a Python function starts or returns."""

    def profile(frame, event, _):
        # Python runs no signal handler as a generator is closed.
        if event in ("call", "return") and frame.f_code.co_name != "<genexpr>":
            hook((frame.f_code.co_filename, frame.f_code.co_qualname, event))

    sys.setprofile(profile)
    try:
        return work()
    finally:
        sys.setprofile(None)


def interrupt_everywhere():
    from llvmlite.binding import get_process_triple

    assert works(repeating())
    seen = {}
    at_each_call(seen.setdefault, lambda: works(repeating()))
    fragile = ("llvmlite/binding", "runtime/loader.py", "llvm/machine.py", "locks.py", "contextlib.py", "weakref")
    moments = [each for k, each in enumerate(seen) if k % 40 == 0 or any(name in each[0] for name in fragile)]
    errors = []  # as in a notebook, they keep their frames alive

    def check(moment):
        function, sent = repeating(), []

        def hook(now):
            if now == moment and not sent:
                sent.append(now)
                signal.raise_signal(signal.SIGINT)

        try:
            at_each_call(hook, lambda: function(X))
            assert not sent, f"an interrupt was lost at {moment}"
        except KeyboardInterrupt as error:
            errors.append(error)
        other.submit(get_process_triple).result(30)
        if len(errors) % 10 == 0:
            assert other.submit(works, function).result(30)

    with ThreadPoolExecutor(1) as other:
        faulthandler.dump_traceback_later(110, exit=True)
        for moment in moments:
            check(moment)
    assert works(repeating())
    print(len(errors))


def test_an_interrupt_is_never_lost_and_leaves_no_lock_held():
    assert int(in_fresh_process(interrupt_everywhere)) > 100


def fork_at(is_moment):
    """Forks while another thread is at that moment of compiling a function, which the child then calls."""
    function, reached = repeating(), threading.Event()

    def hook(now):
        if not reached.is_set() and is_moment(*now):
            reached.set()
            time.sleep(0.1)

    with ThreadPoolExecutor(1) as other:
        future = other.submit(at_each_call, hook, lambda: works(function))
        assert reached.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            os._exit(not works(function))
        assert future.result()
    return os.waitpid(child, 0)[1]


def fork_everywhere():
    print(fork_at(lambda file, *_: "networkx/classes" in file))
    for name in ("Jitted._prepare", "Expr._fresh", "Model._example", "lower_to_program", "_LLVMLock.__exit__"):
        print(fork_at(lambda _, function, event, name=name: function == name))


def test_a_child_waits_on_no_lock_that_another_thread_held():
    assert in_fresh_process(fork_everywhere).split() == ["0"] * 6


def list_unguarded_imports():
    import pickle
    import tempfile

    def audit(event, args):
        if event == "import" and threading.get_ident() not in locks._inside:
            print(args[0])

    sys.addaudithook(audit)
    function = cn.jit(lambda x: cn.exp(x.astype("bfloat16")).sum())
    function(X), function(X[::2]), repeating()(X)
    schedule = function.schedule(X)
    str(schedule), str(schedule.explain()), cn.Trace.from_json(schedule.trace.to_json())
    cn.interpret(schedule)(X)
    kernel = pickle.loads(pickle.dumps(cn.build(schedule)))
    kernel.map([X, X.astype(">f4").view(np.recarray)])
    with tempfile.TemporaryDirectory() as folder:
        kernel.export(f"{folder}/kernel")
        cn.tune(function.lower(X), X, seconds=0, records=f"{folder}/records")


def test_lazy_imports_are_in_critical_sections():
    assert in_fresh_process(list_unguarded_imports) == ""


def test_a_critical_section_delays_every_handler_and_then_restores_it():
    handled, before = [], signal.signal(signal.SIGUSR1, lambda *_: handled.append("signal"))
    handlers = [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGINT)]
    try:
        with pytest.raises(KeyboardInterrupt), locks.critical_section():
            signal.raise_signal(signal.SIGUSR1)
            with locks.critical_section():
                signal.raise_signal(signal.SIGINT)
            handled.append("end")
        assert handled == ["end", "signal"]
        assert [signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGINT)] == handlers
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_delayed_interrupt_keeps_nothing_of_the_section_alive():
    """Or an object of LLVM's would be finalized later, where nothing protects it."""

    @locks.critical_section()
    def section():
        resource = threading.Event()
        made.append(weakref.ref(resource))
        signal.raise_signal(signal.SIGINT)

    made = []
    with pytest.raises(KeyboardInterrupt) as caught:
        section()
    assert caught.value.__traceback__ and made[0]() is None


def test_a_handler_that_c_code_installed_outlives_a_critical_section(tmp_path):
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    with (tmp_path / "stack").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file)
        with locks.critical_section():
            pass
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)
    assert "test_a_handler_that_c_code" in (tmp_path / "stack").read_text()
