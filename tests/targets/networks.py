"""Small networks that several targets are tried on."""

from tests.conversion.judging import normal, with_weights
from tests.helpers import parse


def attending(features):
    width = 2 * features
    model = parse(
        f"""g (float[B,S,{width}] x, float[B,1,S,S] bias) => (float[B,S,{width}] y)
            <int64[4] split = {{0, 0, 2, {features}}}, int64[3] join = {{0, 0, {width}}},
             float scale = {{0.25}}> {{
            q0 = MatMul(x, wq) q1 = Reshape(q0, split) q = Transpose<perm=[0,2,1,3]>(q1)
            k0 = MatMul(x, wk) k1 = Reshape(k0, split) k = Transpose<perm=[0,2,3,1]>(k1)
            v0 = MatMul(x, wv) v1 = Reshape(v0, split) v = Transpose<perm=[0,2,1,3]>(v1)
            s = MatMul(q, k) t = Mul(s, scale) u = Add(t, bias) p = Softmax(u) o = MatMul(p, v)
            r = Transpose<perm=[0,2,1,3]>(o) y = Reshape(r, join) }}""",
        17,
    )
    model = with_weights(model, **dict.fromkeys(("wq", "wk", "wv"), (width, width)))
    return model, {"x": normal(2, 5, width), "bias": normal(2, 1, 5, 5)}
