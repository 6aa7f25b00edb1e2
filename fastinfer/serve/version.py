"""One loaded version of a model, with all its signatures."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fastinfer.errors import InputError
from fastinfer.serve.nested import Shortcut
from fastinfer.serve.servable import Servable
from fastinfer.serve.settings import Limits
from fastinfer.serve.signature import DEFAULT
from fastinfer.serve.status import Code, Refusal


@dataclass
class Version:
    name: str  # of the model
    number: int
    limits: Limits
    servables: dict[str, Servable]  # by signature. Those of one function share theirs
    definitions: Any  # a SignatureDefMap
    refused: dict[str, str] = field(default_factory=dict)  # why the other signatures cannot be run

    @cached_property
    def shortcut(self) -> Shortcut | None:
        return self.servables[DEFAULT].shortcut if DEFAULT in self.servables else None

    @cached_property
    def default(self) -> str:
        """The signature of a request that names none."""
        return next(iter(self.servables)) if len(self.servables) + len(self.refused) == 1 else DEFAULT

    def choose(self, signature: object, code: Code = Code.INVALID) -> Servable:
        """`code` is for an unknown name, which TensorFlow Serving's two ports report differently."""
        if not isinstance(signature, str):
            raise InputError("'signature_name' must be a string")
        if servable := self.servables.get(name := signature or self.default):
            return servable
        if name in self.refused:
            raise Refusal(Code.UNIMPLEMENTED, f'The signature "{name}" cannot be run: {self.refused[name]}')
        raise Refusal(
            code,
            f'Serving signature name: "{name}" not found in signature def. It has {list(self.servables)}',
        )
