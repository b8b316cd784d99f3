"""Tiny decoders with seeded weights, one for each common way of keeping a cache.

    separate   keys and values for each layer, appended to; a mask and positions
    stacked    one tensor for each layer, with keys and values on its first axis, as in GPT-2's
    folded     heads folded into the rows, and the keys transposed, as in BLOOM's
    buffer     of a fixed length, overwritten at the given positions
    fused      com.microsoft.GroupQueryAttention, which appends to the cache itself
    crossed    also reads an encoder's keys and values, and hands them on
    merged     likewise, but an If makes those on the first step and reads the cache on the others

`python -m models.decoders` writes the first as decoder.onnx, and a prompt as decoder.npz.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

FOLDER = Path(__file__).parent
STYLES = ("separate", "stacked", "folded", "buffer", "fused", "crossed", "merged")
VOCABULARY, WIDTH, HEADS, POSITIONS = 96, 32, 2, 48
SIZE = WIDTH // HEADS

_CONSTANTS = f"""int64[4] heads = {{0, 0, {HEADS}, {SIZE}}}, int64[3] joined = {{0, 0, {WIDTH}}},
    int64[1] first = {{0}}, int64[1] second = {{1}},
    int64[2] middle = {{1, 2}}, int64 zero = {{0}}, int64 one = {{1}},
    int64 most = {{{POSITIONS}}}, float scale = {{{SIZE**-0.5}}}, float open = {{0.0}},
    float shut = {{-3.4028235e38}}"""


class _Body:
    """The text of one graph. A merged decoder has two, whose own names begin with ``scope``."""

    def __init__(self, weights: dict[str, tuple[int, ...]], scope: str = "") -> None:
        self.lines: list[str] = []
        self._weights, self._scope = weights, scope

    def op(self, call: str, *operands: str, results: int = 1) -> str:
        names = ", ".join(f"{self._scope}t{len(self.lines)}_{n}" for n in range(results))
        self.lines.append(f"{names} = {call}({', '.join(operands)})")
        return names

    def weight(self, name: str, *shape: int) -> str:
        self._weights[name] = shape
        return name

    def linear(self, x: str, name: str, columns: int = WIDTH) -> str:
        return self.op("MatMul", x, self.weight(name, WIDTH, columns))

    def by_head(self, x: str, name: str) -> str:
        split = self.op("Reshape", self.linear(x, name), "heads")
        return self.op("Transpose<perm = [0, 2, 1, 3]>", split)

    def norm(self, x: str) -> str:
        return self.op("LayerNormalization", x, self.weight("gain", WIDTH))

    def size(self, x: str, axis: str) -> str:
        return self.op("Gather", self.op("Shape", x), axis)

    def attend(self, query: str, keys: str, values: str, allowed: str | None) -> str:
        scores = self.op("MatMul", query, self.op("Transpose<perm = [0, 1, 3, 2]>", keys))
        scores = self.op("Mul", scores, "scale")
        if allowed:
            scores = self.op("Add", scores, self.op("Where", allowed, "open", "shut"))
        mixed = self.op("MatMul", self.op("Softmax<axis = -1>", scores), values)
        return self.op("Reshape", self.op("Transpose<perm = [0, 2, 1, 3]>", mixed), "joined")

    def kept(self, mask: str) -> str:
        return self.op("Unsqueeze", self.op("Cast<to = 9>", mask), "middle")


def _stack(g: _Body, style: str, layers: int, has_past: bool = True) -> list[str]:
    """Returns the logits, and then the present in the order of the past."""
    count = g.size("input_ids", "one")
    total = "most" if style == "buffer" else g.size("attention_mask", "one")
    rows = "cache_position"
    if style != "buffer":
        rows = g.op("Range", g.op("Sub", total, count), total, "one")
    positions = "position_ids" if style in ("separate", "stacked") else rows
    x = g.op("Gather", g.weight("tokens", VOCABULARY, WIDTH), "input_ids")
    x = g.op("Add", x, g.op("Gather", g.weight("places", POSITIONS, WIDTH), positions))
    columns = g.op("Range", "zero", total, "one")
    allowed = g.op("LessOrEqual", columns, g.op("Unsqueeze", rows, "second"))
    if style != "buffer":
        allowed = g.op("And", allowed, g.kept("attention_mask"))
    presents: list[str] = []
    for n in range(layers):
        if style == "fused":
            mixed, *cache = _fused_attention(g, g.norm(x), n, total)
        else:
            mixed, *cache = _self_attention(g, g.norm(x), n, style, allowed, has_past)
        x = g.op("Add", x, g.linear(mixed, f"out{n}"))
        presents += cache
        if style in ("crossed", "merged"):
            mixed, *cache = _cross_attention(g, g.norm(x), n, style, has_past)
            x = g.op("Add", x, mixed)
            presents += cache
        x = g.op("Add", x, g.linear(g.op("Relu", g.linear(g.norm(x), f"up{n}")), f"down{n}"))
    return [g.linear(g.norm(x), "head", VOCABULARY), *presents]


def _self_attention(
    g: _Body, x: str, n: int, style: str, allowed: str, has_past: bool
) -> list[str]:
    query, *new = (g.by_head(x, f"{part}{n}") for part in ("query", "key", "value"))
    past = [f"past_{n}_key", f"past_{n}_value"]
    if style == "stacked":
        past = [g.op("Gather", f"past_{n}_both", index) for index in ("zero", "one")]
    cache = new
    if style == "buffer":
        places = g.op("Unsqueeze", "cache_position", "second")
        places = g.op("Expand", places, g.op("Shape", query))
        write = "ScatterElements<axis = 2>"
        cache = [g.op(write, old, places, part) for old, part in zip(past, new, strict=True)]
    elif style == "folded":
        return _folded_attention(g, query, new, past, allowed)
    elif has_past:
        cache = [g.op("Concat<axis = -2>", *pair) for pair in zip(past, new, strict=True)]
    mixed = g.attend(query, cache[0], cache[1], allowed)
    if style == "stacked":
        cache = [g.op("Concat<axis = 0>", *(g.op("Unsqueeze", part, "first") for part in cache))]
    return [mixed, *cache]


def _folded_attention(
    g: _Body, query: str, new: list[str], past: list[str], allowed: str
) -> list[str]:
    turn, shape = "Transpose<perm = [0, 2, 1]>", g.op("Shape", query)
    rows = g.op("Mul", g.op("Gather", shape, "first"), g.op("Gather", shape, "second"))
    folded = g.op("Concat<axis = 0>", rows, g.op("Shape<start = 2>", query))
    key, value = (g.op("Reshape", part, folded) for part in new)
    keys = g.op("Concat<axis = 2>", past[0], g.op(turn, key))
    values = g.op("Concat<axis = 1>", past[1], value)
    whole = g.op(
        "Concat<axis = 0>", g.op("Shape<end = 2>", query), g.op("Shape<start = 1>", values)
    )
    unfolded = [g.op("Reshape", part, whole) for part in (g.op(turn, keys), values)]
    return [g.attend(query, unfolded[0], unfolded[1], allowed), keys, values]


def _fused_attention(g: _Body, x: str, n: int, total: str) -> list[str]:
    new = [g.linear(x, f"{part}{n}") for part in ("query", "key", "value")]
    last = g.op("Sub", g.op("ReduceSum<keepdims = 0>", "attention_mask", "second"), "one")
    lengths = [g.op("Cast<to = 6>", length) for length in (last, total)]
    call = f"com.microsoft.GroupQueryAttention<num_heads = {HEADS}, kv_num_heads = {HEADS}>"
    return g.op(call, *new, f"past_{n}_key", f"past_{n}_value", *lengths, results=3).split(", ")


def _cross_attention(g: _Body, x: str, n: int, style: str, has_past: bool) -> list[str]:
    cache = given = [f"past_{n}_encoder_{part}" for part in ("key", "value")]
    if not has_past:
        cache = given = [g.by_head("encoded", f"cross_{part}{n}") for part in ("key", "value")]
    elif style == "merged":  # the caller keeps what the first step gave
        empty = f"Constant<value = float[0, {HEADS}, 1, {SIZE}] {{}}>"
        given = [g.op(empty) for _ in cache]
    query = g.by_head(x, f"cross_query{n}")
    return [g.attend(query, cache[0], cache[1], g.kept("encoder_mask")), *given]


def _interface(style: str, layers: int) -> tuple[list[str], dict[str, str]]:
    """The declarations of the inputs that are no cache, and each cache's shape by its stem."""
    inputs = ["int64[batch, sequence] input_ids"]
    if style == "buffer":
        inputs.append("int64[sequence] cache_position")
    else:
        inputs.append("int64[batch, total] attention_mask")
    if style in ("separate", "stacked"):
        inputs.append("int64[batch, sequence] position_ids")
    shape = f"batch, {HEADS}, {POSITIONS if style == 'buffer' else 'LENGTH'}, {SIZE}"
    parts = {"both": f"2, {shape}"} if style == "stacked" else {"key": shape, "value": shape}
    if style == "folded":
        parts = {"key": f"folded, {SIZE}, LENGTH", "value": f"folded, LENGTH, {SIZE}"}
    if style in ("crossed", "merged"):
        inputs.append("int64[batch, source] encoder_mask")
        parts |= dict.fromkeys(("encoder_key", "encoder_value"), shape.replace("LENGTH", "source"))
    if style == "merged":
        inputs += [f"float[batch, source, {WIDTH}] encoded", "bool[1] use_cache_branch"]
    return inputs, {f"{n}_{part}": dims for n in range(layers) for part, dims in parts.items()}


def decoder(style: str = "separate", layers: int = 2, seed: int = 0) -> onnx.ModelProto:
    weights: dict[str, tuple[int, ...]] = {}
    inputs, caches = _interface(style, layers)
    shapes = {"logits": f"batch, sequence, {VOCABULARY}"}
    for stem, dims in caches.items():
        inputs.append(f"float[{dims.replace('LENGTH', 'past')}] past_{stem}")
        shapes[f"present_{stem}"] = dims.replace("LENGTH", "total")

    def graph(scope: str, has_past: bool) -> str:
        g = _Body(weights, scope)
        results = zip(shapes, _stack(g, style, layers, has_past), strict=True)
        return "\n".join([*g.lines, *(f"{scope}{name} = Identity({x})" for name, x in results)])

    def branch(scope: str, has_past: bool) -> str:
        ranks = {name: ", ".join("?" * (dims.count(",") + 1)) for name, dims in shapes.items()}
        results = ", ".join(f"float[{dims}] {scope}{name}" for name, dims in ranks.items())
        return f"{scope} () => ({results}) {{ {graph(scope, has_past)} }}"

    if style == "merged":
        ways = f"then_branch = {branch('later_', True)}, else_branch = {branch('first_', False)}"
        body = f"{', '.join(shapes)} = If(use_cache_branch) <{ways}>"
    else:
        body = graph("", True)
    outputs = ", ".join(f"float[{dims}] {name}" for name, dims in shapes.items())
    domains = '"": 21' + ', "com.microsoft": 1' * (style == "fused")
    model = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{domains}]> "
        f"decoder ({', '.join(inputs)}) => ({outputs}) <{_CONSTANTS}> {{ {body} }}"
    )
    random = np.random.default_rng(seed)
    for name, shape in weights.items():
        spread = 1 if name in ("tokens", "places") else WIDTH**-0.5
        array = np.ones(shape) if name == "gain" else random.standard_normal(shape) * spread
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("float32"), name))
    return model


def prompt(style: str = "separate", rows: int = 2, seed: int = 0) -> dict[str, np.ndarray]:
    """The inputs that only the user can give."""
    random = np.random.default_rng(seed)
    feeds = {"input_ids": random.integers(0, VOCABULARY, (rows, 6))}
    if style in ("crossed", "merged"):
        feeds["encoder_mask"] = np.arange(5) < 5 - np.arange(rows)[:, None] % 2
        feeds["encoder_mask"] = feeds["encoder_mask"].astype(np.int64)
    if style == "merged":
        feeds["encoded"] = random.standard_normal((rows, 5, WIDTH), np.float32)
    for stem in _interface(style, 2)[1] if style == "crossed" else ():
        if "encoder" in stem:
            feeds[f"past_{stem}"] = random.standard_normal((rows, HEADS, 5, SIZE), np.float32)
    return feeds


def main() -> None:
    onnx.save(decoder(), FOLDER / "decoder.onnx")
    np.savez(FOLDER / "decoder.npz", allow_pickle=False, **prompt())


if __name__ == "__main__":
    main()
