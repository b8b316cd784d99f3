"""Small graphs that exercise each gradient rule over its attributes."""
# ruff: noqa: E501  (one case to a line)

import numpy as np

from tests.autodiff import runtime_cases
from tests.autodiff.checking import between, case

A = np.array
POSITIVE, UNIT = between(0.5, 2, 2, 3), between(-0.8, 0.8, 2, 3)
WIDE = between(-2, 2, 4, 5) * 3
END = 2**63 - 1

UNARY = """
    Abs Asinh Atan Ceil Celu<alpha=0.7> Cos Cosh Elu Elu<alpha=0.4> Erf Exp Floor Gelu
    Gelu<approximate="tanh"> HardSigmoid HardSigmoid<alpha=0.5,beta=0.25> HardSwish Hardmax Identity
    LeakyRelu LeakyRelu<alpha=-0.3> LogSoftmax LogSoftmax<axis=0> Mish Neg Relu Round Selu
    Selu<alpha=0.5,gamma=2.0> Shrink<bias=0.25,lambd=1.0> Sigmoid Sign Sin Sinh Softmax
    Softmax<axis=0> Softplus Softsign Tanh ThresholdedRelu ThresholdedRelu<alpha=0.25> EyeLike
    com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.QuickGelu<alpha=1.25>
    LpNormalization LpNormalization<p=1,axis=0>
"""
SHAPES = [((2, 3), (2, 3)), ((2, 1, 3), (4, 1)), ((), (2, 3)), ((2, 3), (1,)), ((1, 3), (2, 3))]

ELEMENTWISE = [
    *(case(f"y = {op}(x)", x=WIDE) for op in UNARY.split()),
    *(case(f"y = {op}(x)", x=POSITIVE) for op in ("Log", "Sqrt", "Reciprocal")),
    *(case(f"y = {op}(x)", x=UNIT) for op in ("Acos", "Asin", "Atanh", "Tan")),
    case("y = Acosh(x)", x=POSITIVE + 1),
    case("y = Swish<alpha=1.5>(x)", opset=24, x=(2, 3)),
    case('y = Gelu<approximate="tanh">(x)', x=A([-40, -9, 9, 40], "f")),
    *(case(f"y = {op}(x, x1)", x=a, x1=b) for op in ("Add", "Sub", "Mul") for a, b in SHAPES),
    *(case("y = Div(x, x1)", x=a, x1=between(1, 2, *b)) for a, b in SHAPES),
    *(
        case(f"y = {op}(x, x1, c)", x=(2, 3), x1=(3,), c=(2, 1))
        for op in ("Sum", "Mean", "Max", "Min")
    ),
    case("y = Mul(x, x)", x=(2, 3)),
    case("y = Mod<fmod=1>(x, m)", x=WIDE, m=A(1.3, "f")),
    case("y = Pow(x, p)", x=POSITIVE, p=(3,)),
    case("y = Pow(x, p)", x=(2, 3), p=A([0, 2, 3])),
    *(case("y = Pow(x, p)", x=(2, 3), p=[p]) for p in (0.0, 1.0, 2.0, 3, 4.0)),
    case("y = Pow(x, p)", x=POSITIVE, p=[-0.5]),
    case("y = PRelu(x, s)", x=(2, 3, 4), s=(3, 1)),
    case("y = Where(c, x, x1)", c=A([[True], [False]]), x=(2, 3), x1=(3,)),
    case("y = Clip(x, low, high)", x=WIDE, low=A(-1, "f"), high=A(1, "f")),
    case("y = Clip(x, low, high)", x=WIDE, low=A(1, "f"), high=A(-1, "f")),
    case('y = Clip(x, "", high)', x=WIDE, high=A(1, "f")),
    case("y = Clip(x, low)", x=WIDE, low=A(0, "f")),
    case("d = Cast<to=11>(x) e = Mul(d, d) y = CastLike(e, x)", x=(2, 3)),
    case("i = Cast<to=7>(x) f = Cast<to=1>(i) y = Mul(f, x)", x=(2, 3)),
    *(case(f"y = com.microsoft.{op}(x, c)", x=(2, 3), c=(3,)) for op in ("BiasGelu", "FastGelu")),
    *(
        case(f"r = {op}<seed=1.0>(x) z = Sub(r, r) y = Add(x, z)", x=POSITIVE / 2)
        for op in ("Bernoulli", "RandomNormalLike", "RandomUniformLike")
    ),
    case("y = Dropout(x)", x=(2, 3)),
    case("r = Constant<value_float=0.5>() y = Dropout(x, r, t)", x=(2, 3), t=A(False)),
]

PRODUCTS = [
    *(
        case("y = MatMul(x, x1)", x=a, x1=b)
        for a, b in [
            ((2, 3), (3, 4)), ((2, 5, 3), (3, 4)), ((2, 3), (5, 3, 4)), ((2, 1, 2, 3), (4, 3, 2)),
            ((3,), (3,)), ((3,), (3, 4)), ((3,), (2, 3, 4)), ((2, 4, 3), (3,)),
        ]
    ),
    case("p = MatMul(x, w) y = Add(p, c)", x=(2, 5, 3), w=(3, 4), c=(4,)),
    case("t = Transpose<perm=[0,1,3,2]>(x) y = MatMul(x, t)", x=(2, 2, 3, 2)),
    case("y = Gemm(x, w)", x=(2, 3), w=(3, 4)),
    case("y = Gemm<transA=1,alpha=0.5>(x, w, c)", x=(3, 2), w=(3, 4), c=(2, 1)),
    case("y = Gemm<transB=1,beta=2.0>(x, w, c)", x=(2, 3), w=(4, 3), c=(4,)),
    case("y = Gemm<transA=1,transB=1>(x, w, c)", x=(3, 2), w=(4, 3), c=()),
    case("t = Transpose(w) y = MatMul(x, t)", x=(2, 5, 3), w=(4, 3)),
    case("t = Transpose(x) y = MatMul(t, w)", x=(3, 2), w=(3, 4)),
    case("y = com.microsoft.FusedMatMul<transB=1,alpha=0.5>(x, w)", x=(2, 2, 3), w=(4, 3)),
    case("y = com.microsoft.FusedMatMul<transBatchA=1,transA=1>(x, w)", x=(3, 2, 4), w=(2, 3, 5)),
    case("y = com.microsoft.TransposeMatMul<transA=1>(x, w)", x=(3, 2), w=(3, 4)),
    *(
        case(f'y = Einsum<equation="{equation}">(x, x1)', x=a, x1=b)
        for equation, a, b in [
            ("bij,bjk->bik", (2, 3, 4), (2, 4, 2)), ("ij,jk", (2, 3), (3, 4)),
            ("...ij,...jk->...ik", (2, 1, 2, 3), (1, 4, 3, 2)), ("i,i->", (3,), (3,)),
            ("ij,k->k", (2, 3), (4,)), ("iij,j->i", (3, 3, 2), (2,)), ("i,j", (2,), (3,)),
        ]
    ),
    *(case(f'y = Einsum<equation="{e}">(x)', x=(3, 3)) for e in ("ii", "ii->i", "ij->ji", "ij->")),
    case('y = Einsum<equation="ab,bc,cd->ad">(x, u, v)', x=(2, 3), u=(3, 2), v=(2, 4)),
]  # fmt: skip

MOVEMENT = [
    case("y = Reshape(x, s)", x=(2, 3, 4), s=[0, -1]),
    case("y = Flatten<axis=2>(x)", x=(2, 3, 4)),
    case("u = Unsqueeze(x, a) y = Squeeze(u, c)", x=(2, 1, 4), a=[0], c=[2]),
    case("y = Transpose<perm=[1,2,0]>(x)", x=(2, 3, 4)),
    case("y = Transpose(x)", x=(2, 3, 4)),
    case("y = Expand(x, s)", x=(3, 1), s=[2, 1, 4]),
    case("y = Expand(x, s)", x=(3, 1), s=A([2, 1, 4])),
    case("y = Tile(x, r)", x=(2, 3, 2), r=[2, 1, 3]),
    case("y = Tile(x, r)", x=(2, 3), r=A([2, 1])),
    case("y = Concat<axis=-1>(x, x1, x)", x=(2, 3), x1=(2, 1)),
    case("a, y, c = Split<axis=1>(x, s)", x=(2, 6), s=[1, 3, 2]),
    case("y, y1 = Split<axis=0,num_outputs=2>(x)", x=(5, 2)),
    case("y = Slice(x, s, e)", x=(4, 5), s=[1, -3], e=[3, END]),
    case("y = Slice(x, s, e)", x=(4, 5), s=A([1, -30]), e=A([-1, 4])),
    case("y = Slice(x, s, e, a, t)", x=(7, 2, 8), s=[1, 0], e=[END, 7], a=[-1, 0], t=[3, 2]),
    case("y = Slice(x, s, e, a, t)", x=(4, 5), s=[-1, 3], e=[-END, 0], a=[0, 1], t=[-1, -2]),
    case("y = Slice(x, s, e, a, t)", x=(4, 5), s=[4], e=[0], a=[1], t=A([-1])),
    case("y = Slice(x, s, e)", x=(4, 5), s=[9], e=[2]),
    case("y = Pad(x, p)", x=(3, 4), p=[1, -1, 2, 1]),
    case("y = Pad(x, p, v, a)", x=(3, 4), p=A([1, 2]), v=(), a=[-1]),
    *(
        case(f'y = Pad<mode="{mode}">(x, p)', x=(2, 3, 4), p=pads)
        for mode in ("reflect", "edge", "wrap")
        for pads in ([0, 2, 1, 0, 1, 3], A([0, 0, 2, 0, 1, 0]))
    ),
    case("y = Trilu(x)", x=(2, 3, 4)),
    case("y = Trilu<upper=0>(x, k)", x=(4, 4), k=A(-1)),
    case("y = ReverseSequence<batch_axis=0,time_axis=1>(x, n)", x=(2, 4, 2), n=A([3, 1])),
    case("y = DepthToSpace<blocksize=2>(x)", x=(2, 8, 2, 3)),
    case('y = DepthToSpace<blocksize=2,mode="CRD">(x)', x=(2, 8, 2, 3)),
    case("y = SpaceToDepth<blocksize=2>(x)", x=(2, 2, 2, 4)),
    case("y = CenterCropPad(x, s)", x=(5, 2), s=[3, 4]),
    case(
        "s = SequenceConstruct(x, x1) y = ConcatFromSequence<axis=1,new_axis=1>(s)",
        x=(2, 3),
        x1=(2, 3),
    ),
    case("e = SequenceEmpty() s = SequenceInsert(e, x) y = SequenceAt(s, i)", x=(2, 3), i=[-1]),
    case("s = SplitToSequence<axis=1,keepdims=0>(x) y = SequenceAt(s, i)", x=(2, 3), i=A(1)),
    case("s = SplitToSequence(x, n) y = SequenceAt(s, i)", x=(5, 3), n=[2, 3], i=[1]),
    case("s = SplitToSequence(x, n) y = SequenceAt(s, i)", x=(5, 3), n=A(2), i=[-1]),
]

REPEATS = A([[0, 2, 0], [-1, 2, 0]])
INDEXING = [
    *(case(f"y = Gather<axis={axis}>(x, i)", x=(3, 3, 3), i=REPEATS) for axis in (0, 1, -1)),
    *(case("y = Gather<axis=1>(x, i)", x=(2, 4), i=i) for i in ([1], [-2], [2, 0], [3, -1], A(2))),
    case("i = Constant<value=int64{1}>() y = Gather<axis=1>(x, i)", x=(2, 4, 2)),
    case("e = Gather(w, i) t = Transpose(w) y = MatMul(e, t)", w=(3, 2), i=REPEATS),
    case("y = Gather(x, i)", x=(3, 2), i=REPEATS.astype(np.int32)),
    *(case(f"y = GatherElements<axis={axis}>(x, i)", x=(3, 3), i=REPEATS) for axis in (0, -1)),
    case("y = GatherElements<axis=1>(x, i)", x=(2, 3), i=A([[2], [0]])),
    case("y = GatherND(x, i)", x=(3, 3, 2), i=A([[0, 2], [-3, -1], [1, 0]])),
    case("y = GatherND(x, i)", x=(3, 3), i=A([1, 2])),
    case("y = GatherND<batch_dims=1>(x, i)", x=(2, 3, 2), i=REPEATS[..., None]),
    case("y, i = TopK<axis=0,largest=0>(x, k)", x=(4, 3), k=[2]),
    case("y = Compress<axis=1>(x, c)", x=(2, 3), c=A([True, False, True])),
    case("y = Compress(x, c)", x=(2, 3), c=A([False, True, True, False])),
    *(
        item
        for how in ("none", "add", "mul", "max", "min")
        for item in (
            case(
                f'y = ScatterElements<axis=1,reduction="{how}">(x, i, u)',
                x=(2, 4),
                i=REPEATS,
                u=(2, 3),
            ),
            case(
                f'y = ScatterND<reduction="{how}">(x, i, u)',
                x=(4, 2),
                i=A([[1], [3], [-3]]),
                u=(3, 2),
            ),
        )
    ),
    case(
        'y = ScatterElements<reduction="mul">(x, i, u)',
        x=(3,),
        i=A([0, 0, 1, 1]),
        u=A([0, 2, 0, 0], "f"),
    ),
]

REDUCTIONS = [
    *(
        item
        for kind in (
            "Sum",
            "Mean",
            "Max",
            "Min",
            "Prod",
            "L1",
            "L2",
            "LogSum",
            "LogSumExp",
            "SumSquare",
        )
        for x in [between(0.5, 2, 2, 3, 2) if kind == "LogSum" else between(-1.25, 1.25, 2, 3, 2)]
        for item in (
            case(f"y = Reduce{kind}<keepdims=0>(x)", x=x),
            case(f"y = Reduce{kind}(x, a)", x=x, a=[1]),
            case(f"y = Reduce{kind}<keepdims=0>(x, a)", x=x, a=[-1, 0]),
        )
    ),
    *(case(f"y = Reduce{k}<noop_with_empty_axes=1>(x)", x=(2, 3)) for k in ("Sum", "Mean", "Max")),
    *(case(f"y = Reduce{k}<keepdims=0>(x, a)", x=(2, 3), a=A([1])) for k in ("Sum", "Mean")),
    case("y = ReduceProd(x, a)", x=A([[0, 2, 3], [0, 0, 1]], "f"), a=[1]),
    case("y = ReduceMean(x)", x=(40, 40)),
    *(case(f"y = Global{kind}Pool(x)", x=(2, 2, 3, 2)) for kind in ("Average", "Max", "Lp")),
    *(
        case(f"y = CumSum<exclusive={exclusive},reverse={reverse}>(x, a)", x=(2, 4), a=A(1))
        for exclusive in (0, 1)
        for reverse in (0, 1)
    ),
]

LABELS = A([[0, 2], [1, 2], [2, 0]])
NORMS = [
    case("y = LayerNormalization(x, s, c)", x=(2, 3, 5), s=(5,), c=(5,)),
    case("y = LayerNormalization<axis=1,epsilon=1e-12>(x, s)", x=(2, 3, 2), s=(3, 2)),
    case("y = RMSNormalization<epsilon=0.1>(x, s)", opset=23, x=(2, 3, 4), s=(4,)),
    case("y = RMSNormalization<axis=1>(x, s)", opset=23, x=(2, 3, 2), s=(3, 2)),
    case("y = SimplifiedLayerNormalization<axis=-1,epsilon=0.1>(x, s)", x=(2, 4), s=(4,)),
    case(
        "y = com.microsoft.SkipLayerNormalization(x, k, s, c, d)",
        x=(2, 2, 4),
        k=(2, 2, 4),
        s=(4,),
        c=(4,),
        d=(4,),
    ),
    case(
        "y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, k, s, d)",
        x=(2, 2, 4),
        k=(2, 2, 4),
        s=(4,),
        d=(4,),
    ),
    case("y = InstanceNormalization<epsilon=0.1>(x, s, c)", x=(2, 3, 2, 3), s=(3,), c=(3,)),
    case("y = GroupNormalization<num_groups=2>(x, s, c)", x=(2, 4, 3), s=(4,), c=(4,)),
    *(
        case(
            "y = BatchNormalization(x, s, c, m, v)", x=x, s=(3,), c=(3,), m=(3,), v=between(1, 2, 3)
        )
        for x in ((4, 3), (2, 3, 2, 2))
    ),
    case("y = MeanVarianceNormalization<axes=[0,2]>(x)", x=(2, 3, 4)),
    case("y = LRN<size=3,alpha=0.5,bias=2.0>(x)", x=(1, 4, 2, 2)),
    *(
        item
        for op in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
        for how in ("none", "sum", "mean")
        for item in (
            case(f'y = {op}<reduction="{how}">(x, t)', x=(3, 4), t=LABELS[:, 0].copy()),
            case(
                f'y = {op}<reduction="{how}",ignore_index=1>(x, t, w)',
                x=(3, 3, 2),
                t=LABELS,
                w=between(1, 2, 3),
            ),
        )
    ),
    case("y, y1 = SoftmaxCrossEntropyLoss<ignore_index=-100>(x, t)", x=(3, 4), t=A([1, -100, 3])),
    case(
        "y = Attention<is_causal=1>(x, k, v)",
        opset=23,
        dynamic_axes=(0,),
        x=(2, 2, 3, 4),
        k=(2, 1, 3, 4),
        v=(2, 1, 3, 4),
    ),
    case(
        "y = Attention<q_num_heads=2,kv_num_heads=2,softcap=2.0>(x, k, v, m)",
        opset=23,
        dynamic_axes=(0, 1),
        x=(2, 3, 4),
        k=(2, 5, 4),
        v=(2, 5, 4),
        m=(3, 5),
    ),
    case(
        "y = RotaryEmbedding(x, c, s, p)",
        opset=23,
        dynamic_axes=(0,),
        x=(2, 2, 3, 4),
        c=(5, 2),
        s=(5, 2),
        p=A([[0, 1, 2], [4, 1, 1]]),
    ),
    case(
        "y = RotaryEmbedding<num_heads=2,interleaved=1,rotary_embedding_dim=2>(x, c, s)",
        opset=23,
        dynamic_axes=(0,),
        x=(1, 2, 8),
        c=[[[0.6], [1.0]]],
        s=[[[0.8], [-0.3]]],
    ),
]

WINDOWS = [
    case("y = Conv(x, w, c)", x=(2, 2, 5), w=(3, 2, 3), c=(3,)),
    case("y = Conv<strides=[3],pads=[0,2]>(x, w)", x=(2, 2, 9), w=(3, 2, 2)),
    case("y = Conv<pads=[3,1]>(x, w)", x=(2, 2, 4), w=(3, 2, 2)),
    case("y = Conv<pads=[3,3],dilations=[2],group=2>(x, w)", x=(2, 2, 4), w=(4, 1, 2)),
    case("y = Conv<pads=[1,1]>(x, w)", opset=22, x=(2, 2, 4), w=(3, 2, 3)),
    case("y = Conv(x, w)", x=(2, 3, 2, 3), w=(2, 3, 1, 1)),
    case("y = Conv<strides=[2,2]>(x, w)", x=(2, 3, 4, 5), w=(2, 3, 1, 1)),
    case("y = Conv<strides=[2,2],pads=[1,1,1,1]>(x, w, c)", x=(2, 2, 6, 5), w=(3, 2, 3, 3), c=(3,)),
    case("y = Conv<group=2,dilations=[2,1],pads=[1,0,2,1]>(x, w)", x=(2, 4, 5, 4), w=(6, 2, 2, 3)),
    case("y = Conv<group=3,strides=[1,2],dilations=[1,2],pads=[2,1,0,0]>(x, w)", x=(1, 3, 3, 7), w=(3, 1, 2, 2)),
    case("y = Conv<strides=[2,1,2],pads=[1,0,0,0,1,1]>(x, w)", x=(2, 2, 4, 3, 4), w=(2, 2, 2, 2, 3)),
    *(
        item
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
        for item in (
            case(f'y = Conv<auto_pad="{mode}",strides=[2,1]>(x, w)', x=(1, 2, 6, 4), w=(2, 2, 3, 2)),
            case(f'y = ConvTranspose<auto_pad="{mode}",strides=[2]>(x, w)', x=(2, 2, 4), w=(2, 3, 3)),
            case(f'y = AveragePool<auto_pad="{mode}",kernel_shape=[3],strides=[2]>(x)', x=(2, 2, 6)),
            case(f'y = MaxPool<auto_pad="{mode}",kernel_shape=[3],strides=[2]>(x)', x=(2, 2, 6)),
        )
    ),
    case("y = ConvTranspose(x, w, c)", x=(2, 2, 4), w=(2, 3, 2), c=(3,)),
    case("y = ConvTranspose<strides=[2,3],pads=[1,0,1,2],output_padding=[1,2]>(x, w, c)", x=(2, 2, 3, 2), w=(2, 3, 3, 3), c=(3,)),
    case("y = ConvTranspose<strides=[2],pads=[1,1],output_padding=[1]>(x, w)", x=(2, 2, 3), w=(2, 3, 3)),
    case("y = ConvTranspose<group=2,dilations=[2,1],strides=[1,2]>(x, w)", x=(1, 4, 2, 3), w=(4, 3, 2, 2)),
    case("y = ConvTranspose<strides=[2,1,2]>(x, w)", x=(1, 2, 2, 2, 2), w=(2, 2, 2, 1, 3)),
    *(
        case(f"y = ConvTranspose<strides=[3],output_shape=[{n}]>(x, w)", dynamic_axes=(0,), x=(2, 2, 3), w=(2, 2, 3))
        for n in (6, 10)
    ),
    *(
        case(f"y = {op}Pool<{settings}>(x)", x=(2, 2, 5, 6))
        for op in ("Max", "Average", "Lp")
        for settings in (
            "kernel_shape=[2,2],strides=[2,2]",
            "kernel_shape=[3,3],strides=[2,2],pads=[1,1,1,1]",
            "kernel_shape=[2,3],strides=[2,2],ceil_mode=1",
            "kernel_shape=[2,2],dilations=[2,1],pads=[1,0,0,1]",
        )
    ),
    case("y = AveragePool<kernel_shape=[3],strides=[2],pads=[1,1],count_include_pad=1,ceil_mode=1>(x)", x=(1, 2, 6)),
    case("y = AveragePool<kernel_shape=[2,2,2],pads=[1,0,0,1,0,0],count_include_pad=1>(x)", x=(1, 2, 3, 3, 2)),
    case("y, i = MaxPool<kernel_shape=[2,2],storage_order=1>(x)", x=(2, 2, 3, 4)),
    case("r = Relu(x) y = MaxPool<kernel_shape=[2],pads=[1,1]>(r)", x=(2, 2, 5)),
    case("y = MaxPool<kernel_shape=[2,2,2]>(x)", x=(1, 2, 3, 3, 2)),
    *(
        item
        for mode in ("nearest", "linear", "cubic")
        for where in ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel")
        for op in [f'Resize<mode="{mode}",coordinate_transformation_mode="{where}">']
        for item in (
            case(f'y = {op}(x, "", s)', x=(2, 1, 3, 5), s=[1.0, 1.0, 2.5, 0.7]),
            case(f'y = {op}(x, "", "", s)', dynamic_axes=(2, 3), x=(2, 1, 3, 5), s=[2, 1, 7, 1]),
        )
    ),
    *(
        case(f"y = GridSample<{settings}>(x, x1)", x=(2, 2, 3, 4), x1=between(-1.25, 1.25, 2, 2, 3, 2))
        for settings in ('mode="linear"', 'align_corners=1,padding_mode="border"', 'mode="nearest"')
    ),
    case("y = GridSample(x, g)", x=(1, 2, 2, 4, 2), g=between(-1, 1, 1, 2, 1, 2, 3)),
    case('t = Transpose<perm=[0,3,1,2]>(x) r = Resize<mode="cubic">(t, "", "", s) y = Transpose<perm=[0,2,3,1]>(r)', x=(1, 5, 5, 2), s=[1, 2, 3, 3]),
    case('y = Resize<mode="linear",antialias=1,axes=[3,2]>(x, "", "", s)', x=(1, 2, 6, 7), s=A([3, 4])),
    case('f = Cast<to=1>(s) y = Resize<nearest_mode="floor">(x, "", f)', x=(2, 2, 3), s=A([1, 1, 2])),
    case(
        'y = Resize<mode="linear",coordinate_transformation_mode="tf_crop_and_resize",extrapolation_value=3.0>(x, r, "", s)',
        x=(1, 1, 4, 4), r=[0, 0, 0.2, 0.1, 1, 1, 1.3, 0.8], s=[1, 1, 3, 4],
    ),
]  # fmt: skip


def recurrent(op, settings="", directions=1, lengths=None, peepholes=False):
    gates, states = {"LSTM": (4, 2), "GRU": (3, 1), "RNN": (1, 1)}[op]
    inputs = {"x": (4, 3, 2), "w": (directions, gates * 2, 2), "r": (directions, gates * 2, 2)}
    inputs |= {"c": (directions, gates * 4), "n": lengths and A(lengths, np.int32)}
    inputs |= {f"h{i}": (directions, 3, 2) for i in range(states)}
    inputs |= {"p": (directions, 6)} if peepholes else {}
    operands = ", ".join('""' if value is None else name for name, value in inputs.items())
    results = ", ".join(["y", "y1", "y2"][: states + 1])
    text = f"{results} = {op}<hidden_size=2{settings}>({operands})"
    return case(text, dynamic_axes=(0, 1), **{k: v for k, v in inputs.items() if v is not None})


BOTH = ',direction="bidirectional"'
RECURRENT = [
    *(recurrent(op, BOTH, 2, lengths=[4, 2, 1]) for op in ("LSTM", "GRU", "RNN")),
    recurrent("LSTM", ',direction="reverse"', peepholes=True),
    recurrent("LSTM", ",clip=1.5,input_forget=1", lengths=[0, 4, 3]),
    recurrent("GRU", ",linear_before_reset=1,clip=2.0"),
    recurrent(
        "GRU",
        ',activations=["HardSigmoid","ScaledTanh"],activation_alpha=[0.1,0.5],activation_beta=[0.5,0.7]',
    ),
    recurrent("RNN", ',activations=["Softsign"]'),
    case('"", y = LSTM<hidden_size=2>(x, w, r)', x=(3, 2, 2), w=(1, 8, 2), r=(1, 8, 2)),
    case("y = GRU<hidden_size=2>(x, w, r)", x=(1, 2, 2), w=(1, 6, 2), r=(1, 6, 2)),
]

BRANCHES = """y = If(c) <
    then_branch = t () => (float[] a) { p = Mul(x, w) a = Tanh(p) },
    else_branch = e () => (float[] b) <float[1] k = {3}> { q = Mul(x, x) b = Mul(q, k) }>"""
LOOP = """y, count, y1 = Loop(n, go, x, zero) <body = l (int64 i, bool on, float[] h, int64[] seen)
    => (bool more, float[] next, int64[] now, float[] item) {
        p = MatMul(h, w) row = Gather(u, i) q = Add(p, row) next = Tanh(q) item = Mul(h, next)
        now = Add(seen, one) more = Less(i, stop) }>"""
LOOPED = {"x": (2, 3), "w": UNIT.T @ UNIT, "u": (4, 3), "go": A(True), "zero": [0], "one": [1]}
APPENDING = """none = SequenceEmpty() rows = SplitToSequence<keepdims=0>(x)
    list, y = Loop(n, "", none, h) <body = l (int64 i, bool on, seq(float[]) so_far, float[] a)
        => (bool more, seq(float[]) longer, float[] b) {
        more = Identity(on) row = SequenceAt(rows, i) p = Mul(a, row) b = Tanh(p)
        longer = SequenceInsert(so_far, b) }>
    y1 = ConcatFromSequence"""
CONTROL_FLOW = [
    *(case(f"{APPENDING}<{how}>(list)", dynamic_axes=(0,), n=A(3), x=(3, 2, 2), h=(2, 2)) for how in ("axis=1,new_axis=1", "axis=-1")),
    *(case(BRANCHES, c=A(taken), x=(2, 3), w=(3,)) for taken in (True, False)),
    *(case(LOOP, dynamic_axes=(0,), n=A(n), stop=A(stop), **LOOPED) for n, stop in ((4, 9), (4, 1))),
    case(LOOP.replace("y1", "items"), dynamic_axes=(0,), n=A(0), stop=A(9), **LOOPED),
    case(
        """y = Loop(n, "", x) <body = l (int64 i, bool on, float[] h) => (bool more, float[] next) {
            more = Identity(on) s = Sin(h) p = Mul(s, w) next = Concat<axis=0>(h, p) }>""",
        n=A(2), x=(1, 2), w=(2,),
    ),
    case(
        """last, y = Loop(n, "", x, w) <body = l (int64 i, bool on, float[] a, float[] b)
            => (bool more, float[] a2, float[] b2) {
            more = Identity(on) a2 = Sin(a) odd = Cast<to=9>(i)
            b2 = If(odd) <then_branch = t () => (float[] s) { s = Mul(a, b) },
                          else_branch = e () => (float[] d) { d = Sub(b, x) }> }>""",
        n=A(3), x=(2,), w=(2,),
    ),
    case(
        """y = Loop(n, "", x) <body = l (int64 i, bool on, float[] h) => (bool more, float[] next) {
            more = Identity(on)
            next = Loop(i, "", h) <body = m (int64 j, bool on2, float[] g) => (bool more2, float[] g2) {
                more2 = Identity(on2) p = Mul(g, w) g2 = Mish(p) }> }>""",
        n=A(3), x=(2,), w=(2,),
    ),
    case(
        """y, y1, y2 = Scan(h, x, u) <num_scan_inputs=2, scan_input_axes=[1,0],
            scan_input_directions=[0,1], scan_output_axes=[0,-1], scan_output_directions=[1,0],
            body = s (float[] state, float[] a, float[] b) => (float[] next, float[] o1, float[] o2) {
                p = Mul(state, a) q = Add(p, b) next = Tanh(q) o1 = Mul(next, b)
                o2 = MatMul(u, state) }>""",
        h=(2,), x=(2, 3), u=(3, 2), dynamic_axes=(1,),
    ),
]  # fmt: skip

SCORES = "t = Transpose<perm=[0,2,1]>(k) s = MatMul(x, t) p = Softmax(s)"
HEADS = {"x": (2, 3, 2), "k": (2, 5, 2), "v": (2, 5, 2), "dynamic_axes": (1,)}
KEPT = A([True, False, True, True, False])
PICKED = "l = LogSoftmax<axis=%d>(x) y = GatherElements<axis=%d>(l, t)"
LOGITS = {"x": (2, 3, 4), "t": A([[[0], [3], [-1]], [[1], [1], [2]]]), "dynamic_axes": ()}
IMAGES = {"x": (3, 2, 8, 8), "dynamic_axes": (0,)}

# fmt: off
SHORT_CUTS = [
    case(f"{SCORES} y = MatMul(p, v)", **HEADS),
    case(f"{SCORES} y = MatMul(p, v) y1 = Sin(p)", **HEADS),
    case(f"{SCORES} q = Mul(p, m) r = Where(kept, q, z) y = MatMul(r, v)",
         m=(5,), kept=KEPT, z=[0.0], **HEADS),
    case(f"{SCORES} q = Where(kept, p, z) y = MatMul(q, v)", kept=KEPT, z=[0.5], **HEADS),
    case(f"{SCORES} q = Mul(p, p) y = MatMul(q, v)", **HEADS),
    case(f"{SCORES} n = IsNaN(p) q = Where(n, z, p) y = MatMul(q, v)", z=[0.0], **HEADS),
    case(f"{SCORES} q = Flatten<axis=2>(p) y = MatMul(q, u)", u=(5, 2), **HEADS),
    case(f"{SCORES} y = MatMul(p, u)", u=(4, 2, 5, 2), **HEADS),
    case("p = Softmax<axis=0>(x) y = MatMul(p, v)", x=(3, 5), v=(5, 2)),
    case("p = Softmax(x) y = MatMul(v, p)", x=(3, 5), v=(3, 3)),
    case("s = Sigmoid(x) y = Mul(s, x) y1 = Sin(s)", x=(2, 3)),
    case("a = Mul(c, x) s = Sigmoid(a) y = Mul(x, s)", x=(2, 3), c=[-1.7]),
    case("a = Mul(c, x) s = Sigmoid(a) y = Mul(x, s)", x=(2, 3), c=(1,)),
    case(PICKED % (2, 2), **LOGITS),
    case(PICKED % (1, 1), x=(2, 3, 2), t=A([[[0, 2]], [[1, 1]]]), dynamic_axes=(1,)),
    case(PICKED % (2, 2), x=(2, 3, 4), t=A([[[0], [3]]])),
    case(f"{PICKED % (2, 2)} y1 = Exp(l)", **LOGITS),
    case("l = LogSoftmax(x) y1 = ReduceSum<keepdims=0>(l, a) y2 = Sin(y1) u = Abs(t)"
         " y = GatherElements<axis=2>(l, u)", a=[-1], **LOGITS),
    case(f"{PICKED % (2, 2)} m = Mul(l, c) y1 = ReduceMean(m, a)",
         a=[2], c=[1.0, 0.0, -2.0, 0.5], **LOGITS),
    case("y = Gather(w, xi)", w=(3, 4), xi=A([[0, -1, 0], [2, 1, 0]])),
    *(case(f"s = Constant<value=int64 {{{start}}}>() d = Constant<value=int64 {{1}}>() n = Size(x)"
           " r = Range(s, n, d) u = Unsqueeze(r, a) y = Gather(x, u)", x=(5,), a=[0])
      for start in (1, -1)),
    case("y = Conv(x, w, c)", w=(3, 2, 1, 1), c=(3,), **IMAGES),
    case("y = Conv<strides=[2,3], pads=[0,1,0,2]>(x, w)", w=(3, 2, 1, 1), **IMAGES),
    case("y = Conv<pads=[1,1,1,1]>(x, w, c)", w=(3, 2, 3, 3), c=(3,), **IMAGES),
    case("y = ConvTranspose<strides=[2,2]>(x, w)", w=(2, 3, 2, 2), **IMAGES),
    case("y = ConvTranspose<strides=[2,2], output_padding=[1,0]>(x, w)", w=(2, 3, 1, 1), **IMAGES),
]
"""Where a rule takes a shorter way, and near misses where it must not."""
# fmt: on

ALL = [
    *ELEMENTWISE, *PRODUCTS, *MOVEMENT, *INDEXING, *REDUCTIONS, *NORMS, *WINDOWS, *RECURRENT,
    *CONTROL_FLOW, *runtime_cases.ALL, *SHORT_CUTS,
]  # fmt: skip
