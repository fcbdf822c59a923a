"""An exercise: its questions, the source of their expected results, and its JSON format."""

import ast
import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ..._common.user_file import run_file
from ...modules import Module
from .loading import resolve_lazy_imports
from .questions import Question
from .reference import PassSequence, ReferencePass, generate_sequence

SELF_TEST_FILE = "selftest.json"
_FORMAT_VERSION = 1
#: The keys of the file format, for the dataclass fields that have a different name.
_JSON_KEYS = {
    "input_names": "inputs",
    "output_name": "output",
    "part_by_state": "gradients",
    "allowed_builtins": "may_use",
    "buffers": "memory",
    "output_std": "deviation",
    "output_gradient": "upstream",
    "initial_gradients": "stale",
}

type Json = Any
#: A test takes the submitted function and a generator, and raises AssertionError on failure.
type FunctionTest = Callable[[Callable[..., object], np.random.Generator], None]


@dataclass(frozen=True)
class Exercise:
    """The questions, with the solution's `source` and `namespace` or a self-test's passes."""

    questions: list[Question]
    source: str = ""
    namespace: Mapping[str, Any] = field(default_factory=dict)
    stored_sequences: Mapping[str, PassSequence] = field(default_factory=dict)

    @property
    def is_self_test(self) -> bool:
        return not self.source

    def get_solution_class(self, name: str) -> type[Module]:
        return self.namespace[name]

    def get_function_tests(self, name: str) -> dict[str, FunctionTest]:
        """Return the tests of the function `name`, keyed by the part that each test marks."""
        return {test.__name__.replace("_", " "): test for test in self.namespace["TESTS"][name]}

    def make_sequences(self, name: str, seeds: Iterable[int]) -> list[PassSequence]:
        """Return a sequence of passes of the class `name` per seed, or else the stored sequence."""
        if self.is_self_test:
            return [self.stored_sequences[name]]
        return [generate_sequence(self.get_solution_class(name), seed) for seed in seeds]

    def make_self_test(self) -> Exercise:
        """Return the exercise for students: example inputs and outputs, without any gradients."""
        questions = [question for question in self.questions if not question.is_function]
        sequences = {}
        for question in questions:
            (sequence,) = self.make_sequences(question.name, [0])
            passes = [
                dataclasses.replace(reference, gradients=None) for reference in sequence.passes
            ]
            sequences[question.name] = dataclasses.replace(sequence, passes=passes)
        return Exercise(questions, stored_sequences=sequences)

    def to_json(self) -> str:
        sequences = {
            name: {
                "arguments": _format_literal(sequence.arguments),
                "is_seeded": sequence.is_seeded,
                "passes": [_encode_fields(reference) for reference in sequence.passes],
            }
            for name, sequence in self.stored_sequences.items()
        }
        document = {
            "format": _FORMAT_VERSION,
            "questions": [_encode_fields(question) for question in self.questions],
            "source": self.source,
            "stored": sequences,
        }
        return json.dumps(document, default=np.ndarray.tolist)

    @classmethod
    def from_json(cls, text: str | bytes, allow_source: bool) -> Self:
        """Parse the output of `to_json`. A solution's source is run only with `allow_source`."""
        document = json.loads(text)
        if document["format"] != _FORMAT_VERSION:
            raise ValueError(f"format version {document['format']} is unsupported; upgrade bprop")
        questions = [_decode_fields(Question, record) for record in document["questions"]]
        if allow_source and document["source"]:
            return cls(questions, document["source"], run_solution(document["source"]))
        names = (question.name for question in questions)
        sequences = {name: _decode_sequence(document["stored"][name]) for name in names}
        return cls(questions, stored_sequences=sequences)


def run_solution(source: str) -> dict[str, Any]:
    """Run a solution from its `source`, since a worker has no solution file. Return its globals."""
    module = run_file("<solution>", source.encode())
    names = [name for name, value in vars(module).items() if callable(value)]
    resolve_lazy_imports(module, source.encode(), names)
    return vars(module)


def _format_literal(arguments: object) -> str:
    """Return `arguments` as a Python literal, or "None" if they contain any other object."""
    with contextlib.suppress(ValueError, SyntaxError):
        return repr(ast.literal_eval(repr(arguments)))
    return "None"


def _encode_fields(instance: Question | ReferencePass) -> Json:
    return {_JSON_KEYS.get(name, name): value for name, value in vars(instance).items()}


def _decode_fields[Record: (Question, ReferencePass)](cls: type[Record], record: Json) -> Record:
    names = (member.name for member in dataclasses.fields(cls))
    return cls(**{name: record[_JSON_KEYS.get(name, name)] for name in names})


def _decode_sequence(record: Json) -> PassSequence:
    def decode_arrays(value: Json) -> Json:
        if isinstance(value, dict):
            return {name: np.array(array) for name, array in value.items()}
        return np.array(value) if isinstance(value, list) else value

    passes = [
        _decode_fields(ReferencePass, {key: decode_arrays(value) for key, value in fields.items()})
        for fields in record["passes"]
    ]
    arguments = ast.literal_eval(record["arguments"])
    return PassSequence(arguments, passes, record["is_seeded"] and arguments is not None)
