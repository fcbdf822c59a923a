"""For every way of reading mutable state, a guard fails or the code falls back to numpy."""

import ast
import dis
import importlib
import operator
import pkgutil
import sys
import types

import numpy as np
import pytest

import bprop.modules
from bprop import modules
from bprop.engine import Unreplayable
from bprop.jit import bytecode, purity
from bprop.jit.guard_set import GuardSet
from bprop.jit.guards import Guard, Slot
from bprop.machines import Regressor
from bprop.modules import costs

PRELUDE = """
import abc, argparse, collections, contextvars, copy, dataclasses, enum, functools, io, itertools
import logging, math, operator, os, pathlib, random, sys, types, typing, weakref
import numpy as np
from bprop.modules import *

G = 1
class Box:
    def __init__(self, v=1): self.v = v
"""
LAYER = """
class Gain(Module):
    def fprop(self, inp, out): out.x = inp.x * ({expression})
layer = Gain()
vars(layer).update(globals().get("attributes", {{}}))
"""
X = np.ones((1, 2))


def define_class(*members, base=""):
    """Return the source of a class `C` with these members, and of an instance `c`."""
    return f"class C({base}):\n " + "\n ".join(members) + "\nc = C()"


def define_reader(method, base="", result="G"):
    """Return the source of a class whose `method` returns `result`."""
    return define_class(f"def {method}(self, *args, **kwargs): return {result}", base=base)


# Each case is (setup, expression in fprop, mutation). The mutation defaults to "G = 2".
GUARDED = {
    "__str__": (define_reader("__str__", result="str(G)"), "float(str(c))"),
    "__repr__ in a list": (define_reader("__repr__", result="'x' * G"), "len(str([c]))"),
    "__format__": (define_reader("__format__", result="str(G)"), "float(f'{c}')"),
    "percent format": (define_reader("__str__", result="str(G)"), "float('%s' % c)"),
    "str as a callback": (define_reader("__str__", result="str(G)"), "float(*map(str, [c]))"),
    "format field": ("c = Box()", "float('{0.v}'.format(c))", "c.v = 2"),
    "__float__": (define_reader("__float__", result="1.0 * G"), "math.sqrt(c)"),
    "__index__": (define_reader("__index__"), "[3, 4, 5][c]"),
    "__bool__": (define_reader("__bool__", result="G > 1"), "2 if c else 1"),
    "__len__": (define_reader("__len__"), "len(c)"),
    "__hash__": (define_reader("__hash__"), "hash(c)"),
    "__eq__": (define_reader("__eq__", result="G > 1"), "1 + (c == 0)"),
    "__contains__": (define_reader("__contains__", result="G > 1"), "1 + (0 in c)"),
    "__rmul__": (define_reader("__rmul__"), "2 * c"),
    "__iter__": (define_class("def __iter__(self): yield G"), "sum(c)"),
    "__array__": (define_reader("__array__", result="np.ones(2) * G"), "np.asarray(c)"),
    "__array_ufunc__": (define_reader("__array_ufunc__"), "np.exp(c)"),
    "__getattr__": (define_reader("__getattr__"), "c.missing"),
    "__setattr__": (
        define_class("def __setattr__(self, name, value): a[0] = G")
        + "\na = [1]\ndef f():\n c.v = 0\n result, a[0] = a[0], 1\n return result",
        "f()",
    ),
    "__missing__": (define_reader("__missing__", "dict"), "c[0]"),
    "__class_getitem__": (define_reader("__class_getitem__"), "C[0]"),
    "__copy__": (define_reader("__copy__"), "copy.copy(c)"),
    "__enter__": (
        define_class("def __enter__(self): return G", "def __exit__(self, *args): pass")
        + "\ndef f():\n with c as value: return value",
        "f()",
    ),
    "added special method": ("c = Box()", "2 if c else 1", "Box.__len__ = lambda self: 0"),
    "keys": (
        define_class("def keys(self): return range(G)", "def __getitem__(self, key): return 1"),
        "len(dict(c))",
    ),
    "numpy calls a method": (define_reader("sum"), "np.sum(c)"),
    "a ufunc calls a method": (define_reader("exp"), "np.exp(c)"),
    "numpy reads an attribute": ("c = Box()\nc.ndim = 1", "np.ndim(c)", "c.ndim = 2"),
    "descriptor": (
        define_reader("__get__", result="args[0].v") + "\nBox.w = c\nb = Box()",
        "b.w",
        "b.v = 2",
    ),
    "property": (define_class("v = property(lambda self: self.w)", "w = 1"), "c.v", "c.w = 2"),
    "enum.property": (
        "class E(enum.Enum):\n A = 1\n @enum.property\n def v(self): return G",
        "E.A.v",
    ),
    "enum _missing_": (
        "class E(enum.Enum):\n A = 1\n B = 2\n"
        " @classmethod\n def _missing_(cls, value): return cls(G)",
        "E(0).value",
    ),
    "classmethod": (define_class("v = 1", "f = classmethod(lambda c: c.v)"), "c.f()", "C.v = 2"),
    "staticmethod": (
        define_class("f = staticmethod(lambda b: b.v)") + "\nb = Box()",
        "c.f(b)",
        "b.v = 2",
    ),
    "unbound method": (define_reader("f", result="self.v") + "\nb = Box()", "C.f(b)", "b.v = 2"),
    "method through type()": (
        define_reader("f", result="self.v") + "\nb = Box()",
        "type(c).f(b)",
        "b.v = 2",
    ),
    "rebound receiver": (
        define_class("def f(self, b):\n  self = b\n  return self.v") + "\nb = Box()",
        "c.f(b)",
        "b.v = 2",
    ),
    "shadowed receiver": (
        define_reader("f", result="(lambda self: self.v)(args[0])") + "\nb = Box()",
        "c.f(b)",
        "b.v = 2",
    ),
    "variadic receiver": (
        define_class("def f(*args): return args[0].v", "v = 1"),
        "c.f()",
        "c.v = 2",
    ),
    "conditional receiver": ("a, b = Box(), Box()", "(a if G else b).v", "a.v = 2"),
    "super": (
        "class A:\n def f(self): return self.v\n"
        + define_class("v = 1", "def f(self):\n  base = super()\n  return base.f()", base="A"),
        "c.f()",
        "c.v = 2",
    ),
    "constructor": (define_class("def __init__(self): self.v = G"), "C().v"),
    "constructor through type()": (define_class("def __init__(self): self.v = G"), "type(c)().v"),
    "Module constructor": (define_class("def __init__(self): self.v = G", base="Module"), "C().v"),
    "__bases__": (
        "class A: v = 1\nclass B: v = 2\n" + define_class("pass", base="A"),
        "c.v",
        "C.__bases__ = (B,)",
    ),
    "__class__": (define_class("v = 1") + "\nclass D: v = 2", "c.v", "c.__class__ = D"),
    "__dict__": ("c = Box()", "c.v", "c.__dict__ = {'v': 2}"),
    "__code__": ("f = lambda: 1", "f()", "f.__code__ = (lambda: 2).__code__"),
    "__defaults__": ("f = lambda v=1: v", "f()", "f.__defaults__ = (2,)"),
    "__kwdefaults__": ("f = lambda *, v=1: v", "f()", "f.__kwdefaults__['v'] = 2"),
    "shadowed default": (define_class("v = 1") + "\nc.w = 0", "c.v", "del c.w; c.v = 2"),
    "shadowed method": (define_reader("f"), "c.f()", "c.f = lambda: 2"),
    "shadowed builtin": ("", "abs(1)", "abs = lambda value: 2"),
    "deleted attribute": (define_class("v = 2") + "\nc.v = 1", "c.v", "del c.v"),
    "slot": (define_class("__slots__ = 'v'") + "\nc.v = 1", "c.v", "c.v = 2"),
    "function attribute": ("def f(): return f.v\nf.v = 1", "f()", "f.v = 2"),
    "namespace ==": (
        "a, b = (types.SimpleNamespace(v=1) for _ in 'ab')",
        "1 + (a != b)",
        "a.v = 2",
    ),
    "namespace repr": ("c = argparse.Namespace(v=1)", "len(repr(c))", "c.v = 22"),
    "dataclass repr": (
        "@dataclasses.dataclass\n" + define_class("v: int = 1"),
        "len(repr(c))",
        "c.v = 22",
    ),
    "named tuple": ("c = collections.namedtuple('C', 'v')([1])", "c.v[0]", "c.v[0] = 2"),
    "module __getattr__": (
        "c = [types.ModuleType('c')]\nc[0].__getattr__ = lambda name: G",
        "c[0].v",
    ),
    "new module attribute": (
        "c = [types.ModuleType('c')]\n"
        "def f():\n try: return c[0].v\n except AttributeError: return 1",
        "f()",
        "c[0].v = 2",
    ),
    "numpy callback": ("f = lambda row: G", "np.apply_along_axis(f, 0, np.ones(2))"),
    "sort key": ("f = lambda v: (v - G) ** 2", "min([1, 2], key=f)"),
    "errstate decorator": ("f = np.errstate(over='ignore')(lambda: G)", "f()"),
    "print options": ("", "len(str(np.ones(1) / 3))", "np.set_printoptions(precision=2)"),
    "default factory": ("f = lambda: G", "collections.defaultdict(f)[0]"),
    "generator function": ("def f(): yield G", "next(f())"),
    "array shape": ("a = np.ones(4)", "len(a)", "a.resize((2, 2))"),
    "array dtype": (
        "a = np.ones(1)",
        "a.itemsize",
        "a.__setstate__((1, (2,), np.dtype('f'), False, a.tobytes()))",
    ),
    "large array": ("a = np.ones(1000)", "a[-1]", "a[-1] = 2"),
    "array base": ("b = np.ones(4)\na = b[:1]", "a.base[3]", "b[3] = 2"),
    "dict order": ("d = {1: 0, 2: 0}", "next(iter(d))", "d[1] = d.pop(1)"),
    "OrderedDict order": (
        "d = collections.OrderedDict({1: 0, 2: 0})",
        "next(iter(d))",
        "d.move_to_end(1)",
    ),
    "long list": ("a = [1] * 100", "a[99]", "a[99] = 2"),
    "list length": ("a = [1]", "len(a)", "a.append(1)"),
    "list subclass": (
        define_reader("__iter__", "list", "iter(())") + "\nc.append(1)",
        "c[0]",
        "c[0] = 2",
    ),
    "float subclass": (define_reader("__add__", "float"), "c + 1"),
    "exception": (define_reader("__str__", "Exception", "str(G)"), "float(str(c))"),
    "Param subclass": (
        "class P(Param): pass\np = P([1.0])\np.v = 1\nattributes = {'p': p}",
        "self.p.x * self.p.v",
        "p.v = 2",
    ),
    "State subclass": ("class S(State): pass\ns = S([1.0])\ns.v = 1", "s.x * s.v", "s.v = 2"),
    "State value": ("s = State([1.0])", "s.x", "s.x = [2.0]"),
    "State mode": ("s = State([1.0])", "1 + s.training", "s.enter(State(training=True).mode)"),
    "frozen": ("attributes = {'b': Buffer(1)}", "1 + self.b.frozen", "layer.b.frozen = True"),
    "params()": (
        "attributes = {'a': None}",
        "1 + len(self.params())",
        "layer.a = Param([1.0])",
    ),
    "called child": ("attributes = {'a': LeakyReLU(0.5)}", "self.a([[-1.0]])", "layer.a.leak = 2"),
    "indexed child": (
        "attributes = {'a': Sequential(LeakyReLU(0.5))}",
        "self.a[0].leak",
        "layer.a.layers[0] = LeakyReLU(2)",
    ),
}

REJECTED = {
    "np.vectorize": ("f = np.vectorize(lambda v: G)", "f(0)"),
    "np.frompyfunc": ("f = np.frompyfunc(lambda v: G, 1, 1)", "f(0)"),
    "np.poly1d": ("f = np.poly1d([1.0])", "f(0)", "f.coeffs[0] = 2"),
    "np.bmat": ("M = np.ones((1, 1))", "np.bmat('M')[0, 0]", "M = 2 * M"),
    "np.geterr": ("", "len(np.geterr()['over'])", "np.seterr(over='ignore')"),
    "errstate that raises": (
        "def f():\n try:\n  with np.errstate(over='raise'): return np.exp(G * 500.0) * 0 + 1\n"
        " except Exception: return 2",
        "f()",
    ),
    "masked array": ("a = np.ma.array([1, 2])", "a.sum()", "a[0] = np.ma.masked"),
    "record": ("a = np.ones(1, [('v', float)])\nr = a[0]", "r['v']", "a['v'] = 2"),
    "Path.read_text": ("file.write_text('1')", "float(file.read_text())", "file.write_text('2')"),
    "derived Path": ("d = file.parent", "1 + (d / 'a').exists()", "(d / 'a').touch()"),
    "np.loadtxt": ("file.write_text('1')", "np.loadtxt(str(file))", "file.write_text('2')"),
    "StringIO": ("s = io.StringIO('1')", "float(s.getvalue())", "s.write('2')"),
    "environment": ("", "len(os.getenv('BPROP_GAIN', 'a'))", "patch.setenv('BPROP_GAIN', 'ab')"),
    "context variable": ("v = contextvars.ContextVar('v', default=1)", "v.get()", "v.set(2)"),
    "logger": ("log = logging.Logger('log', 1)", "log.level", "log.setLevel(2)"),
    "iterator": (
        "a = itertools.cycle([1] * 99 + [2] * 99)",
        "next(a)",
        "[*itertools.islice(a, 99)]",
    ),
    "generator": ("a = (G for _ in itertools.count())", "next(a)"),
    "dict view": ("d = {0: 1}\nv = d.values()", "sum(v)", "d[0] = 2"),
    "mapping proxy": ("d = {0: 1}\nv = types.MappingProxyType(d)", "v[0]", "d[0] = 2"),
    "bytearray": ("a = bytearray([1])", "a[0]", "a[0] = 2"),
    "weak reference": ("b = Box()\nr = weakref.ref(b)", "r().v", "b.v = 2"),
    "defaultdict": ("d = collections.defaultdict(lambda: G)", "d.default_factory()"),
    "cache": ("f = functools.cache(lambda: G)", "f()", "G = 2; f.cache_clear()"),
    "singledispatch": (
        "f = functools.singledispatch(lambda v: 1)",
        "f(0)",
        "f.register(int, lambda v: 2)",
    ),
    "attrgetter": ("b = Box()", "operator.attrgetter('v')(b)", "b.v = 2"),
    "format variable": ("b, s = Box(), '{0.v}'", "float(s.format(b))", "b.v = 2"),
    "bound format": ("b, f = Box(), '{0.v}'.format", "float(f(b))", "b.v = 2"),
    "bound __getattribute__": ("b = Box()\nf = b.__getattribute__", "f('v')", "b.v = 2"),
    "Cython method": ("r = np.random.RandomState(0)\nf = r.get_state", "f()[1][0]", "r.seed(1)"),
    "globals": ("", "globals()['G']"),
    "eval": ("", "eval('G')"),
    "frame": ("", "(v for v in ()).gi_frame.f_globals['G']"),
    "id": ("b = Box()", "1 + (id(b) == G)", "G = id(b)"),
    "metaclass": (
        "class M(type):\n def __len__(cls): return G\nclass C(metaclass=M): pass",
        "len(C)",
    ),
    "class pattern": (
        "b = Box()\ndef f():\n match b:\n  case Box(v=v): return v",
        "f()",
        "b.v = 2",
    ),
    "import": ("sys.v = 1\ndef f():\n import sys\n return sys.v", "f()", "sys.v = 2"),
    "library special method": (
        "s = io.StringIO('a')\n" + define_class("__index__ = staticmethod(s.tell)"),
        "1 + operator.index(c)",
        "s.read()",
    ),
}

# Each case is (setup, expression in fprop). The attribute or method `log` cannot be guarded.
UNREAD = {
    "np.log": ("attributes = {'log': logging.getLogger()}", "np.log(2)"),
    "np.log in a built-in": (
        "attributes = {'log': logging.getLogger(), 'a': LogAdd()}",
        "self.a([[1.0, 2.0]])",
    ),
    "another receiver": (
        "c = Box()\nc.log = sys.stdout\nattributes = {'log': 2}",
        "self.log * c.v",
    ),
    "namespace": ("c = argparse.Namespace(v=1, log=sys.stdout)\nf = lambda c: c.v", "f(c)"),
    "formatted key": (
        "@dataclasses.dataclass\n" + define_class("log: object = sys.stdout", "v: int = 1"),
        "{'W1': 2}[f'W{c.v}'] + {'W1': 2}['W{}'.format(c.v)]",
    ),
    "error message": (
        define_reader("__repr__", result="str(vars(self))")
        + "\ndef f(c):\n if G > 1: raise TypeError(f'{c} {type(c)} ' + str(c))\n return 1",
        "f(c)",
    ),
    "type test": (
        define_class("def __init__(self): self.log = sys.stdout", base="Module"),
        "isinstance(c, (C, pathlib.Path)) + (type(c) is C) + len(type(c).__name__)",
    ),
    "array over bytes": ("a = np.frombuffer(bytes(8))", "len(a.base)"),
    "tuple of classes": (
        define_class("def __init__(self): self.log = sys.stdout") + "\nCLASSES = C, int",
        "isinstance(1, CLASSES)",
    ),
    "total_ordering": ("@functools.total_ordering\n" + define_reader("__lt__"), "c >= 1"),
    "pure Path method": ("", "len(file.with_suffix('.a').name)"),
    "SciPy": ("import scipy.special", "scipy.special.expit(1) + scipy.special.logsumexp([1])"),
    "enum": ("E = enum.IntFlag('E', 'A B')", "int(E.A | E.B) + len(f'{E.A}')"),
    "generic class": ("class C[T](abc.ABC): v = 1\nc = [C()]", "c[0].v"),
    "NamedTuple": ("class C(typing.NamedTuple): v: int", "C(1)._replace(v=2).v"),
}


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """Return a function that defines a layer, and returns the script's globals."""

    def define_layer(setup, expression):
        namespace = {"__name__": "script", "file": tmp_path / "gain.txt", "patch": monkeypatch}
        source = PRELUDE + setup + LAYER.format(expression=expression)
        exec(compile(source, "/home/ada/script.py", "exec"), namespace)
        return namespace

    with np.errstate(), np.printoptions():
        yield define_layer


def build_guards(module):
    variables = [*module.params(), *module.named_buffers().values()]
    return GuardSet([module], ["fprop"], variables)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("name", GUARDED | REJECTED)
def test_mutation_invalidates_guards_and_changes_prediction(name, run_script):
    setup, expression, mutation = (*(GUARDED | REJECTED)[name], "G = 2")[:3]
    namespace = run_script(setup, expression)
    layer = namespace["layer"]
    machine = Regressor(layer)
    initial = [machine.predict(X) for _ in range(20)][-1]
    if name in REJECTED:
        with pytest.raises(Unreplayable, match=r"`.+` \(type \S+, read at script.py, line \d+\)"):
            build_guards(layer)
    else:
        interpreted, compiled = build_guards(layer), build_guards(layer)
        assert all(compiled.is_valid() for _ in range(20))
    exec(mutation, namespace)
    if name in GUARDED:
        assert not interpreted.is_valid()
        assert not compiled.is_valid()
    assert not np.allclose(layer(X), initial)
    np.testing.assert_allclose(machine.predict(X), layer(X))


@pytest.mark.parametrize("name", UNREAD)
def test_unread_state_causes_no_fallback(name, run_script):
    layer = run_script(*UNREAD[name])["layer"]
    guards = build_guards(layer)
    layer(X)
    assert guards.is_valid()


def test_fallback_reason_contains_access_path_type_and_line_number(run_script):
    layer = run_script("attributes = {'log': logging.Logger('log')}", "self.log.level")["layer"]
    with pytest.raises(Unreplayable) as error:
        build_guards(layer)
    assert str(error.value) == (
        "cannot guard `Gain.log` (type logging.Logger, read at script.py, line 12) against mutation"
    )


@pytest.mark.parametrize(
    "mutate",
    [
        lambda net, patch: patch.setattr(modules.Linear, "fprop", modules.ReLU.fprop),
        lambda net, patch: patch.setattr(net[0], "fprop", modules.ReLU().fprop),
        lambda net, patch: patch.setattr(net[1], "gain", 2.0),
    ],
    ids=["class method", "instance method", "setting"],
)
def test_patching_a_builtin_module_invalidates_guards(mutate, monkeypatch):
    net = modules.Sequential(modules.Linear(2, 2, rng=0), modules.Sigmoid(2))
    guards = build_guards(net)
    assert guards.is_valid()
    mutate(net, monkeypatch)
    assert not guards.is_valid()


def test_patching_a_builtin_helper_function_invalidates_guards(monkeypatch):
    guards = GuardSet([modules.BinaryCE()], ["bprop"])
    monkeypatch.setattr(costs, "logistic", np.tanh)
    assert [guard.path for guard in guards.find_failures()] == ["logistic"]


def test_attribute_hook_that_builtin_code_calls_is_guarded():
    settings = {"leak": 0.5}

    class Delegating(modules.LeakyReLU):
        def __init__(self):
            pass

        def __getattr__(self, name):
            return settings[name]

    guards = GuardSet([Delegating()], ["fprop"])
    settings["leak"] = 0.1
    assert not guards.is_valid()


def test_new_class_attribute_causes_a_guard_failure(run_script):
    namespace = run_script("def f():\n Box.count = 1\n return 1", "f()")
    guards = build_guards(namespace["layer"])
    namespace["f"]()
    assert [guard.path for guard in guards.find_failures()] == ["Box.count"]


def test_a_module_name_does_not_exempt_code_from_guards():
    namespace = {"__name__": "bprop.modules.linear", "G": 1}
    guards = GuardSet([eval("lambda: G", namespace)], ["__call__"])
    namespace["G"] = 2
    assert [guard.path for guard in guards.find_failures()] == ["G"]


def test_aliased_attribute_is_not_private(run_script):
    setup = "a = np.ones(2)\npair = (a,)\nattributes = {'pair': pair, 'b': np.ones(2)}"
    layer = run_script(setup, "self.pair[0] * pair[0] * self.b")["layer"]
    guards = build_guards(layer)
    assert not guards.is_private(Slot(layer, "pair"))
    assert guards.is_private(Slot(layer, "b"))


def test_replace_guards_removes_slots_and_adds_guards(run_script):
    layer = run_script("attributes = {'a': [1]}", "self.a[0]")["layer"]
    guards, settings = build_guards(layer), [1]
    guards.replace_guards([Slot(layer, "a")], [Guard(lambda: settings[0])])
    layer.a = [2]
    assert all(guards.is_valid() for _ in range(20))
    settings[0] = 2
    assert not guards.is_valid()


def test_restore_values_reverts_assignments(run_script):
    setup = "a, b = [1], Box()\ndef f():\n global G\n G = a[0] = b.v = b.new = 2\n return 1"
    namespace = run_script(setup, "f()")
    guards = build_guards(namespace["layer"])
    namespace["f"]()
    assert {guard.path for guard in guards.restore_values()} == {"G", "a", "b.v", "b.new"}
    assert (namespace["G"], namespace["a"], vars(namespace["b"])) == (1, [1], {"v": 1})


def test_restore_values_reverts_an_in_place_array_write(run_script):
    namespace = run_script("a = np.zeros((2, 4))[:, ::2]", "a[0]")
    guards = build_guards(namespace["layer"])
    namespace["a"] += 1
    guards.restore_values()
    assert not namespace["a"].any()


def test_scratch_array_is_excluded_from_the_guard_cost(run_script):
    layer = run_script("attributes = {'a': np.ones(100_000)}", "self.a[0]")["layer"]
    guards = build_guards(layer)
    with pytest.raises(Unreplayable, match=r"`Gain.a` \(type numpy.ndarray"):
        guards.require_cheap(1)
    guards.replace_guards([Slot(layer, "a")], [])
    guards.require_cheap(1)


@pytest.mark.parametrize("clause", ["except AttributeError", "except"])
def test_attribute_read_under_an_except_clause_cannot_be_scratch(clause, run_script):
    setup = (
        f"def f(self):\n try: old = self.last\n {clause}: old = 1\n"
        " self.last = old + 1\n return old"
    )
    layer = run_script(setup, "f(self)")["layer"]
    guards = build_guards(layer)
    layer(X)
    failures = [(guard.path, guard.slot) for guard in guards.find_failures()]
    assert failures == [("Gain.last", None)]


def test_sampling_from_the_rng_of_a_stored_state_causes_a_guard_failure(run_script):
    layer = run_script("attributes = {'s': State(1, rng=0)}", "self.s.rng.random()")["layer"]
    guards = build_guards(layer)
    layer(X)
    failures = [(guard.path, guard.slot) for guard in guards.find_failures()]
    assert failures == [("Gain.s.rng", None)]


def test_method_that_reads_a_parameter_through_its_closure_compiles():
    bias = modules.Bias(2)

    class Shift(modules.Identity):
        def fprop(self, inp, out):
            out.x = inp.x + bias.bias.x

    machine = Regressor(modules.Sequential(bias, Shift()))
    for _ in range(20):
        machine.predict(X)
    bias.bias.x = 1.0
    np.testing.assert_allclose(machine.predict(X), X + 2)
    assert machine.engine_reason == ""


def test_view_of_a_parameter_is_accepted_only_in_a_scratch_attribute(run_script):
    setup = "p = Param([1.0])\nattributes = {'p': p, 'view': p.x[:]}\n"
    with pytest.raises(Unreplayable, match="view of a parameter"):
        build_guards(run_script(setup, "self.view")["layer"])

    setup += "def f(self):\n self.view = self.p.x[:]\n return self.view"
    layer = run_script(setup, "f(self)")["layer"]
    build_guards(layer).replace_guards([Slot(layer, "view")], [])
    with pytest.raises(Unreplayable, match="view of a parameter"):
        build_guards(layer).replace_guards([], [])


UNSUPPORTED_OPCODES = """
DELETE_NAME END_ASYNC_FOR GET_AITER GET_ANEXT GET_AWAITABLE IMPORT_FROM IMPORT_NAME LOAD_BUILD_CLASS
LOAD_FROM_DICT_OR_DEREF LOAD_FROM_DICT_OR_GLOBALS LOAD_LOCALS LOAD_NAME MATCH_CLASS
SETUP_ANNOTATIONS STORE_NAME
"""
INTERNAL_OPCODES = "CACHE ENTER_EXECUTOR EXIT_INIT_CHECK INTERPRETER_EXIT RESERVED TRACE_RECORD"


def test_every_opcode_of_this_interpreter_is_classified():
    real = {name for name, code in dis.opmap.items() if code < 256 and "INSTRUMENTED" not in name}
    others = {*UNSUPPORTED_OPCODES.split(), *INTERNAL_OPCODES.split()}
    assert real - bytecode.SUPPORTED_OPCODES == real & others


def test_unknown_opcode_causes_fallback(monkeypatch):
    known = bytecode.SUPPORTED_OPCODES - {"UNARY_INVERT"}
    monkeypatch.setattr(bytecode, "SUPPORTED_OPCODES", known)
    with pytest.raises(Unreplayable, match="UNARY_INVERT"):
        GuardSet([lambda value: ~value], ["__call__"])


def test_purity_is_determined_by_function_identity_and_not_by_name():
    impostor = types.FunctionType((lambda: 0).__code__, {"__name__": "numpy"}, "ones")
    assert purity.is_pure(np.ones)
    assert not purity.is_pure(impostor)
    assert not any(map(purity.is_pure, [np.save, np.seterr, operator.methodcaller, print]))


def test_builtin_modules_satisfy_their_stateless_declaration():
    """No submodule of `bprop.modules` rebinds a global or imports one of `impure_libraries`."""
    impure_libraries = {"datetime", "os", "pathlib", "random", "secrets", "time"}
    for info in pkgutil.walk_packages(bprop.modules.__path__, "bprop.modules."):
        module = importlib.import_module(info.name)
        assert purity.is_declared_stateless(module)
        with open(module.__file__, encoding="utf-8") as file:
            assert not any(
                isinstance(node, ast.Global) for node in ast.walk(ast.parse(file.read()))
            )
        assert not any(
            value is sys.modules.get(name, ...)
            for name in impure_libraries
            for value in vars(module).values()
        )
