"""A compiled training step: a graph, its manifest, and the starting value of its state."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.edit import copy_model, keep_outputs, make_input
from ampc.graph.io.load import SOURCES, ModelSource, load_model
from ampc.graph.io.save import output_files, to_proto, to_skeleton, write_model
from ampc.graph.normalize import normalize
from ampc.graph.query import name_of, nodes, values, values_by_name
from ampc.graph.shapes.declared import sizes_unnamed
from ampc.graph.shapes.dims import static_dims
from ampc.graph.tensors import FLOAT, SMALL, Array, convert_array, retyped
from ampc.graph.verify import verify
from ampc.precision.record import read_record
from ampc.step import forward, schedules
from ampc.step.manifest import METADATA_KEY, Manifest
from ampc.step.peak import expected_peak
from ampc.step.state_file import raw_bytes, read_tensors, write_tensors
from ampc.support.errors import AmpcError, AmpcWarning, listing
from ampc.support.files import PathLike, writing
from ampc.support.settings import TARGETS

_FINGERPRINT = "fingerprint"


@dataclass(eq=False, repr=False)
class Step:
    model: ir.Model
    """Normalized. Its metadata holds the manifest and the forward model."""
    manifest: Manifest
    state: dict[str, Any]
    """The starting value of each state input, as a lazy ``ir`` tensor: call ``.numpy()``."""
    schedule: Callable[[int], float] | None = None
    """The learning rate by updates applied. A built-in one is saved; another callable is not."""
    originals: dict[str, Any] = field(default_factory=dict)
    """The exact frozen weights of ``manifest.frozen``. After ``load``, see ``restore``."""
    report: Any = None
    """What the compiler decided, on a step that was just compiled."""
    not_trained: tuple[str, ...] = ()
    """The weights that ``train`` or ``freeze`` left out, on a step that was just compiled."""
    constants: dict[str, str] = field(default_factory=dict)
    """Why each other stored tensor that the loss depends on is no weight, on such a step too."""

    def __repr__(self) -> str:
        manifest = self.manifest
        return f"<Step {manifest.level} {manifest.dtype}, {len(manifest.parameters)} parameters>"

    @property
    def data_inputs(self) -> list[ir.Value]:
        """The inputs that a batch feeds."""
        return [value for value in self.model.graph.inputs if value.name not in self.state]

    def to_proto(self) -> onnx.ModelProto:
        with self._as_written():
            return to_proto(self.model)

    def peak_memory(self, batch: Mapping[str, Any]) -> int | None:
        """The bytes that a Trainer is expected to hold on a GPU, for batches shaped like this one.

        None if it lacks an input whose sizes matter.
        """
        shapes = {name: np.shape(item) for name, item in batch.items()}
        return expected_peak(self.model, self.manifest, shapes)

    def _as_written(self) -> contextlib.AbstractContextManager[None]:
        """ONNX Runtime holds a freed buffer for the next tensor that is declared to have its shape,
        however far off, which would undo much of what recomputing saves."""
        return sizes_unnamed(self.model) if self.manifest.recomputes else contextlib.nullcontext()

    def files(self, path: PathLike) -> list[Path]:
        """What ``save`` writes: the state, external data if there is any, and the graph."""
        return [state_path(path), *output_files(self.model, path)]

    def save(self, path: PathLike) -> None:
        """Write ``path`` and the ``.safetensors`` file beside it, both or neither."""
        if self.schedule is not None and self.manifest.schedule is None:
            message = "a callable learning rate is not saved; give it to the Trainer as schedule="
            warnings.warn(message, AmpcWarning, stacklevel=2)
        files, manifest = self.files(path), self.manifest
        # The manifest goes here too, for runtimes that cannot read a model's metadata.
        metadata = {_FINGERPRINT: manifest.fingerprint, METADATA_KEY: manifest.to_json()}
        with writing(*files, inputs=self.model.meta.get(SOURCES, ())) as streams:
            write_tensors(streams[0], self.state, metadata)
            with self._as_written():
                write_model(self.model, files[1:], streams[1:])

    @classmethod
    def load(cls, path: PathLike) -> Step:
        model = load_model(path)
        if METADATA_KEY not in model.metadata_props:
            raise AmpcError(f"{path} is not a training step; make one with 'ampc compile'")
        text = model.metadata_props[METADATA_KEY]
        manifest = Manifest.from_json(text, f"the manifest of {path}")
        if "target" not in json.loads(text) and (record := read_record(model)):
            manifest = dataclasses.replace(manifest, target=record.target)
        if manifest.target not in TARGETS:
            raise AmpcError(
                f"{path} is for the target {manifest.target!r}, which this ampc does not know"
            )
        state, metadata = read_tensors(state_path(path), "the step's state file")
        if metadata.get(_FINGERPRINT) != manifest.fingerprint:
            raise AmpcError(
                f"{state_path(path)} was not written with {path}: their fingerprints differ; "
                "compile the step again"
            )
        normalize(model)
        verify(model)
        model.meta[SOURCES] = (*model.meta.get(SOURCES, ()), state_path(path).resolve())
        schedule = schedules.from_table(manifest.schedule) if manifest.schedule else None
        step = cls(model, manifest, state, schedule)
        if fault := step._fault():
            raise AmpcError(f"the step {path} is damaged: {fault}")
        return dataclasses.replace(step, state={name: state[name] for name in manifest.state})

    def seal(self) -> None:
        """Fingerprint the finished graph and state, and write the manifest into the graph."""
        metadata = self.model.metadata_props
        stand_ins = {
            name_of(node.outputs[0]): mark if isinstance(mark, str) else node.inputs[mark].name
            for node in nodes(self.model.graph)
            if (mark := node.meta.get(marks.AT_INFERENCE)) is not None
        }
        self.manifest = dataclasses.replace(self.manifest, at_inference=stand_ins)
        metadata[METADATA_KEY] = dataclasses.replace(self.manifest, fingerprint="").to_json()
        hashed = hashlib.sha256(to_skeleton(self.model).SerializeToString())
        for tensor in self.state.values():
            hashed.update(raw_bytes(tensor))
        self.manifest = dataclasses.replace(self.manifest, fingerprint=hashed.hexdigest()[:32])
        metadata[METADATA_KEY] = self.manifest.to_json()
        fault = self._fault()
        if fault:
            raise AmpcError(f"a pass after 'update' broke the step: {fault}")

    def cut(self, outputs: Iterable[str], inputs: Iterable[str] = ()) -> ir.Model:
        """The part of the step that computes the tensors ``outputs``, with ``inputs`` fed.

        It has only the inputs that it reads.
        """
        model = copy_model(self.model)
        for key in (METADATA_KEY, forward.METADATA_KEY, forward.LOSS_KEY):
            model.metadata_props.pop(key, None)
        named = values_by_name(model.graph)
        named |= {name: make_input(model.graph, named[name]) for name in inputs}
        keep_outputs(model.graph, (named[name] for name in outputs))
        return model

    def gradient_graph(self) -> ir.Model:
        """The first half: a batch and state in; the loss, its denominator and ``exchange`` out."""
        manifest = self.manifest
        denominator = [manifest.denominator] if manifest.denominator else []
        return self.cut([manifest.loss, *denominator, *manifest.exchange.tensors])

    def update_graph(self) -> ir.Model:
        """The second half: ``exchange`` and state in; ``found_inf``, next state and norm out."""
        manifest = self.manifest
        outputs = (manifest.found_inf, *manifest.state.values(), manifest.grad_norm)
        return self.cut(filter(None, outputs), manifest.exchange.tensors)

    def forward_model(self, state: Mapping[str, Array] | None = None) -> ir.Model:
        """The model as it was given, with the parameters and statistics of ``state`` stored.

        ``state`` is by input name, and defaults to the starting state. The frozen weights that
        ``inexact_weights`` lists have their 16-bit values. A model that came in 16 bits is widened.
        """
        if forward.METADATA_KEY not in self.model.metadata_props:
            raise AmpcError("the step holds no forward model to export")
        model = forward.unpack(self.model.metadata_props[forward.METADATA_KEY])
        manifest, weights = self.manifest, {}
        needed = {p.state for p in manifest.parameters.values()} | {*manifest.statistics.values()}
        arrays = {name: self.state[name].numpy() for name in needed} if state is None else state
        for name, parameter in manifest.parameters.items():
            weights[name] = ir.Tensor(convert_array(parameter.view(arrays[parameter.state]), FLOAT))
        weights |= {name: ir.Tensor(arrays[held]) for name, held in manifest.statistics.items()}
        frozen = {name: self._frozen(name, model) for name in manifest.frozen}
        if lost := [name for name, tensor in frozen.items() if tensor is None]:
            raise AmpcError(
                f"the step does not hold {listing(lost)}; export needs the model that it was "
                f"compiled from ({manifest.source or 'given in memory'})"
            )
        forward.fill(model, weights | frozen)
        model.meta[SOURCES] = self.model.meta.get(SOURCES, ())
        return model

    def inexact_weights(self) -> list[str]:
        """The frozen weights whose exact values neither the step nor ``originals`` holds."""
        stored = self.model.graph.initializers
        return [
            name
            for name, frozen in self.manifest.frozen.items()
            if name not in self.originals
            and (
                frozen.tensor is None
                or frozen.digest not in forward.forms_by_digest(stored[frozen.tensor].const_value)
            )
        ]

    def restore(self, source: ModelSource) -> None:
        """Take into ``originals`` each frozen weight that the model ``source`` holds unchanged."""
        model = load_model(source)
        normalize(model)
        # By content: weights that the exporter merged are one tensor there.
        stored = (v.const_value for v in values(model.graph) if v.const_value is not None)
        large = (t for t in stored if t.size > SMALL and t.dtype != ir.DataType.STRING)
        found = {key: form for t in large for key, form in forward.forms_by_digest(t).items()}
        for name, frozen in self.manifest.frozen.items():
            if frozen.digest in found:
                self.originals[name] = found[frozen.digest]
        read = (self.model.meta.get(SOURCES, ()), model.meta.get(SOURCES, ()))
        self.model.meta[SOURCES] = (*read[0], *read[1])

    def _frozen(self, name: str, model: ir.Model) -> Any:
        holder = self.manifest.frozen[name].tensor
        if name in self.originals or holder is None:
            return self.originals.get(name)
        tensor: Any = self.model.graph.initializers[holder].const_value
        empty: Any = model.graph.initializers[name].const_value
        return tensor if tensor.dtype == empty.dtype else retyped(tensor, empty.dtype)

    def _fault(self) -> str | None:
        """Where the manifest, the graph and the state disagree, if they do."""
        manifest, graph = self.manifest, self.model.graph
        inputs = {name_of(value): value for value in graph.inputs}
        scalars = (manifest.loss_scale, manifest.learning_rate, *manifest.counters.values())
        spans = manifest.held()
        held = (*scalars, *manifest.statistics.values(), *(span.tensor for _, span in spans))
        outputs = (manifest.loss, manifest.found_inf, manifest.grad_norm, *manifest.state.values())
        for kind, names, known in (
            ("input", manifest.state, inputs),
            ("starting value for", manifest.state, self.state),
            ("state", held, manifest.state),
            ("output", outputs, {value.name for value in graph.outputs}),
            ("tensor", manifest.inner_tensors(), values_by_name(graph)),
            ("weight", (frozen.tensor for frozen in manifest.frozen.values()), graph.initializers),
        ):
            if missing := [name for name in names if name is not None and name not in known]:
                return f"it has no {kind} {listing(missing)}"
        for name in manifest.state:
            tensor, value = self.state[name], inputs[name]
            if tensor.dtype != value.dtype or static_dims(value) != tensor.shape.numpy():
                return f"the starting value of {name!r} has the wrong type or shape"
        for parameter, span in spans:
            room = self.state[span.tensor].size - parameter.size
            if min(parameter.shape, default=0) < 0 or not 0 <= span.offset <= room:
                return f"a parameter lies outside {span.tensor!r}"
        return None


def state_path(path: PathLike) -> Path:
    """``STEP.safetensors`` for ``STEP.onnx``."""
    step = Path(path)
    if step.name in ("", ".."):
        raise AmpcError(f"{step} is a folder, not a file")
    return step.with_suffix(".safetensors")
