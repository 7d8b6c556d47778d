"""The layers under PyTorch's transforms, compilers and modes."""

import copy
import io
import pickle

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import kan_kernels as kk
import oracle
from baselines import Reference
from kan_kernels.ops.linear_operators import backward_op, encode_description, forward_op
from support import (
    DEVICE,
    FORMS,
    MAIN_BASES,
    assert_matches_oracle,
    bases,
    forms,
    make_inputs,
    make_layer,
    run_python,
    run_torchrun,
)

# A GPU has the time for every basis.
two_bases = (
    bases if DEVICE == "cuda" else pytest.mark.parametrize("basis", ["sine", "nonuniform_cubic"])
)


def test_import_needs_only_torch_and_changes_nothing():
    script = """
import sys, torch
for name in ("triton", "torchvision", "sklearn", "matplotlib", "scipy"):
    sys.modules[name] = None
state = lambda: (torch.get_rng_state().tolist(), torch.get_default_dtype(), torch.is_grad_enabled(),
                 torch.backends.cuda.matmul.fp32_precision, torch.get_num_threads())
before = state()
import kan_kernels as kk
assert state() == before
layer = kk.KANLinear(2, 2)
layer(torch.ones(2)).sum().backward()
with kk.use_backend("triton"):
    layer(torch.ones(2))
"""
    assert "Triton is not installed" in run_python("-c", script, succeeds=False).stderr


@forms
@bases
def test_gradcheck(form, basis):
    layer = make_layer(form, basis, 3, 2, torch.float64)
    names = [name for name, _ in layer.named_parameters()]

    def call(x, *parameters):
        return func.functional_call(layer, dict(zip(names, parameters, strict=True)), x)

    inputs = (make_inputs(layer, 4)[0], *layer.parameters())
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


@forms
@two_bases
def test_higher_derivatives_and_their_gradients(form, basis, backend):
    def compute_derivatives(layer, x):
        actual = [layer(layer(x))]  # twice, so that x depends on the weights
        for _ in range(3):
            actual += torch.autograd.grad(actual[-1].sum(), x, create_graph=True)
        return *actual, *torch.autograd.grad(actual[2].square().sum(), layer.weight)

    layer = make_layer(form, basis, 3, 3)
    x = make_inputs(layer, 6)[0]
    reference_values = compute_derivatives(Reference(layer).double(), x.double())
    for actual, expected in zip(compute_derivatives(layer, x), reference_values, strict=True):
        assert expected.any()
        assert (actual - expected).norm() <= 1e-5 * expected.norm()


def make_tangent_function(f):
    def compute_tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, torch.ones_like(x)))).tangent

    return compute_tangent


TRANSFORMS = {
    "vmap": func.vmap,
    "grad": lambda f: func.grad(lambda x: f(x).square().sum()),
    "per-sample": lambda f: func.vmap(func.grad(lambda x: f(x).sum())),
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "jacfwd twice": lambda f: func.jacfwd(func.jacfwd(f)),
    "hessian": func.hessian,
    "dual": make_tangent_function,
    "vectorized": lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@forms
@bases
def test_transforms(form, basis):
    layer = make_layer(form, basis)
    reference, x = Reference(layer).double(), make_inputs(layer, 2)[0].detach()
    for label, transform in TRANSFORMS.items():
        with kk.use_backend("triton"):
            actual = transform(layer)(x)
        expected = transform(reference)(x.double())
        assert 0 < (actual - expected).norm() <= 1e-5 * expected.norm(), label


@forms
@two_bases
def test_compile_with_dynamic_shapes(form, basis, backend):
    torch.compiler.reset()
    layer = make_layer(form, basis)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_matches_oracle(layer, *make_inputs(layer, 2, 4), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_oracle(layer, *make_inputs(layer, 6, 7), compiled)


@forms
def test_inductor_runs_the_kernels(form, kernels):
    torch.compiler.reset()
    layer = make_layer(form, "cubic")
    compiled = torch.compile(layer, fullgraph=True)
    x, grad_y = make_inputs(layer, 9)
    assert_matches_oracle(layer, x, grad_y, compiled)
    assert any("forward" in name for name in kernels) and any(
        "backward" in name for name in kernels
    )
    layer.update_grid(x)
    layer.refine(4)
    assert_matches_oracle(layer, x, grad_y, compiled)
    kernels.clear()
    with kk.use_backend("torch"):
        compiled(x)
    assert not kernels
    with torch.no_grad():
        compiled(x)


@pytest.mark.parametrize(("form", "basis"), [("edgewise", "cubic"), ("dimwise", "sine")])
def test_opcheck(form, basis, backend):
    layer = make_layer(form, basis).requires_grad_(False)
    x, grad_y = make_inputs(layer, 4)
    layer_tensors = [layer.weight, layer.amplitude, layer.base_weight, layer.bias, layer.mask]
    tensors = [x.detach(), *layer_tensors, *layer.basis.tensors()]
    flags = [True, *(isinstance(tensor, nn.Parameter) for tensor in tensors[1:])]
    key = layer.basis.description.content_key
    description = encode_description(form, key, "silu", False, backend, None)
    for op, args in [
        (forward_op, (tensors, description, torch.float32)),
        (backward_op, (grad_y, tensors, flags, description)),
    ]:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("form", "basis"), list(zip([*FORMS] * 3, MAIN_BASES, strict=True)))
def test_export_and_onnx(form, basis):
    import onnxruntime

    layer = make_layer(form, basis, device="cpu").eval()
    x, other = (make_inputs(layer, rows)[0].detach() for rows in (4, 7))
    with kk.use_backend("triton"):
        program = torch.export.export(layer, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert "kan_kernels" not in str(program.graph)
    assert_close(program.module()(other), layer(other))
    model = torch.onnx.export(program, verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": other.numpy()})
    assert_close(torch.from_numpy(y), layer(other))


@forms
@pytest.mark.filterwarnings("ignore")
def test_strict_export_and_tracing(form):
    model = nn.Sequential(make_layer(form, "cubic"))
    x, other = make_inputs(model[0], 4)[0].detach(), make_inputs(model[0], 4)[0].detach()
    program = torch.export.export(model, (x,), strict=True)
    assert "kan_kernels." not in str(program.graph)
    for traced in (program.module(), torch.jit.trace(model, x), torch.fx.symbolic_trace(model)):
        assert_close(traced(other), model(other))


@forms
@two_bases
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(form, basis, dtype, backend):
    layer = make_layer(form, basis, 17, 5)
    x, grad_y = make_inputs(layer, 9)
    actual = assert_matches_oracle(
        layer, x, grad_y.to(dtype), torch.autocast(DEVICE, dtype)(layer), dtype
    )
    assert actual.pop("y").dtype == dtype
    assert {gradient.dtype for gradient in actual.values()} == {torch.float32}


def test_autocast_takes_half_input_and_does_not_round_full_input(backend):
    layer = make_layer("edgewise", kk.Fourier(40), 2, 2)
    layer.weight.data.normal_()
    x, grad_y = make_inputs(layer, 9)
    for x_in in (x, x.bfloat16()):
        assert_matches_oracle(
            layer,
            x_in,
            grad_y.bfloat16(),
            torch.autocast(DEVICE, torch.bfloat16)(layer),
            torch.bfloat16,
        )


@forms
def test_grad_scaler_skips_an_overflow_and_then_steps(form, backend):
    layer = make_layer(form, "sine")
    x, before = make_inputs(layer, 4)[0], layer.weight.detach().clone()
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**20, backoff_factor=2.0**-12)
    for has_stepped in (False, True):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = layer(x).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(layer.weight, before) != has_stepped
    assert layer.weight.isfinite().all()


@forms
@pytest.mark.parametrize("basis", [kk.BSpline(300), kk.RBF(300), kk.Fourier(300)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_keeps_a_fine_grid(form, basis, dtype):
    layer = FORMS[form](3, 8, basis, device=DEVICE)
    half = copy.deepcopy(layer).to(dtype)
    assert {p.dtype for p in half.parameters()} == {dtype}
    assert_close(
        dict(half.basis.named_buffers()), dict(layer.basis.named_buffers()), rtol=0, atol=0
    )
    x = make_inputs(half, 50)[0]
    assert (half(x) - layer(x.float())).norm() <= oracle.TOLERANCE[dtype] * layer(x.float()).norm()


@forms
@two_bases
def test_checkpointing_and_inference_mode(form, basis, backend):
    layer = make_layer(form, basis)
    x, grad_y = make_inputs(layer, 4)
    y = assert_matches_oracle(
        layer, x, grad_y, lambda x: checkpoint(layer, x, use_reentrant=False)
    )["y"]
    checkpoint(layer, x, use_reentrant=True).backward(grad_y)
    oracle.assert_matches(layer, x, grad_y, {"x": x.grad, "weight": layer.weight.grad})
    with torch.inference_mode():
        assert torch.equal(copy.deepcopy(layer)(x), y)


@forms
@two_bases
def test_the_meta_device(form, basis):
    real = make_layer(form, basis)
    with torch.device("meta"):
        layer = FORMS[form](5, 3, real.basis.description)
    layer(torch.empty(4, 5, device="meta")).sum().backward()
    assert layer.weight.grad.shape == layer.weight.shape
    x, grad_y = make_inputs(real, 4)
    assigned = copy.deepcopy(layer)
    assigned.load_state_dict(real.state_dict(), assign=True)
    assert torch.equal(assigned(x), real(x))
    layer.to_empty(device=DEVICE).reset_parameters()
    assert_matches_oracle(layer, x, grad_y)


@forms
@two_bases
def test_copies(form, basis, backend):
    layer, file = make_layer(form, basis), io.BytesIO()
    torch.save(layer.state_dict(), file)
    loaded = FORMS[form](5, 3, layer.basis.description, device=DEVICE)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    x = make_inputs(layer, 4)[0]
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded):
        assert torch.equal(other(x), layer(x))


def test_pickles_and_traced_graphs_run_in_another_process(tmp_path):
    entries, x = [], torch.randn(4, 5)
    for form in FORMS:
        model = nn.Sequential(make_layer(form, kk.BSpline(7, 2), device="cpu"))
        model[0].update_grid(x)
        graph = make_fx(model.requires_grad_(False))(x)
        assert "kan_kernels.forward" in graph.code
        entries += [
            (module, model(x))
            for module in (model, torch.fx.symbolic_trace(copy.deepcopy(model)), graph)
        ]
    torch.save((x, entries), tmp_path / "models.pt")
    script = """
import torch, torch._dynamo, kan_kernels  # on 2.11, loading a make_fx graph needs Dynamo
x, entries = torch.load("models.pt", weights_only=False)
print(sum(model(x).allclose(expected) for model, expected in entries))
"""
    assert run_python("-c", script, cwd=tmp_path).stdout.strip() == "6"


def write_through_data(target, source):
    for tensor, value in zip(
        target.state_dict(keep_vars=True).values(), source.state_dict().values(), strict=True
    ):
        tensor.data.copy_(value)
    return target


def write_in_inference_mode(target, source):
    with torch.inference_mode():
        return write_through_data(copy.deepcopy(target), source)


def bind_compiled_state(target, source):
    torch.compiler.reset()
    call = torch.compile(
        lambda state, x: func.functional_call(target, state, x), backend="aot_eager"
    )
    call(target.state_dict(), make_inputs(target, 9)[0].detach())
    return lambda x: call(source.state_dict(), x)


WRITES = {
    "data": write_through_data,
    "deepcopy": lambda target, source: copy.deepcopy(write_through_data(target, source)),
    "inference_mode": write_in_inference_mode,
    "compiled functional_call": bind_compiled_state,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("form", "basis"), [("edgewise", "cubic"), ("dimwise", "fourier")])
def test_buffers_written_without_a_trace_take_effect(write, form, basis, backend):
    target, source = make_layer(form, basis), make_layer(form, basis)
    buffer = source.basis.tensors()[0]
    buffer += 0.7 * torch.rand_like(buffer)
    source.prune_edges(float(source.edge_strengths().median()))
    x, grad_y = make_inputs(source, 9)
    target(x)
    with torch.no_grad():
        oracle.assert_matches(source, x, grad_y, {"y": WRITES[write](target, source)(x.detach())})


@forms
@pytest.mark.parametrize(
    ("basis", "name"), [("sine", "basis.phase"), ("cubic", "basis.knots"), ("rbf", "mask")]
)
def test_a_frozen_tensor_written_before_backward_raises(form, basis, name, backend):
    layer = make_layer(form, basis).requires_grad_(False)
    y = layer(make_inputs(layer, 4)[0])
    layer.state_dict()[name].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@forms
@pytest.mark.parametrize("basis", ["nonuniform_cubic", "fourier"])
def test_gradient_of_a_tensor_that_the_basis_does_not_learn(form, basis):
    layer = make_layer(form, basis, 2, 2, torch.float64)
    x, name = make_inputs(layer, 5)[0].detach(), f"basis.{layer.basis.names[0]}"
    tensor = layer.basis.tensors()[0].clone().requires_grad_()

    def call(tensor):
        return func.functional_call(layer, {name: tensor}, x)

    assert torch.autograd.gradcheck(call, tensor)
    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager")
    assert_close(*(torch.autograd.grad(f(tensor).sum(), tensor) for f in (compiled, call)))


@forms
def test_flop_count(form, backend):
    layer = make_layer(form, "sine", 20, 10)
    x = make_inputs(layer, 32)[0]
    with FlopCounterMode(display=False) as counter:
        y = layer(x)
        forward_flops = counter.get_total_flops()
        y.sum().backward()
    assert_close(y, layer(x))
    expected = 2 * 32 * 20 * 10 * (layer.terms + 1 if form == "edgewise" else 1)
    assert expected <= forward_flops <= 1.5 * expected
    assert 3 * expected <= counter.get_total_flops() <= 4.5 * expected


@forms
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(form, layout, backend):
    layer = make_layer(form, "sine")
    sequences = [make_inputs(layer, length)[0] for length in (2, 0, 5)]
    outputs = layer(torch.nested.as_nested_tensor(sequences, layout=layout))
    assert outputs.layout == layout
    expected = [layer(sequence) for sequence in sequences]
    assert_close(list(outputs.unbind()), expected)
    losses = (torch.cat(y).square().sum() for y in (outputs.unbind(), expected))
    assert_close(*(torch.autograd.grad(loss, [layer.weight, sequences[2]]) for loss in losses))


@forms
def test_compiled_autograd(form, backend):
    torch.compiler.reset()
    layer = make_layer(form, "sine")
    x, grad_y = make_inputs(layer, 4)
    y = layer(x)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: y.backward(grad_y), backend="eager")()
    oracle.assert_matches(layer, x, grad_y, {"x": x.grad, "weight": layer.weight.grad})


def test_parametrizations():
    layer = nn.utils.parametrizations.weight_norm(make_layer("edgewise", "sine"))
    layer(make_inputs(layer, 4)[0]).sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


def test_ddp_and_fsdp2():
    assert run_torchrun("tests/ops/distributed_worker.py").stdout.count("agreed") == 2


@pytest.mark.parametrize("form", ["dimwise", "edgewise"])
def test_timm(form):
    from functools import partial

    import timm

    block = kk.KANFeedForward if form == "dimwise" else partial(kk.KANFeedForward, form=form)
    model = timm.create_model("vit_tiny_patch16_224", mlp_layer=block, img_size=32, depth=2)
    model.to(DEVICE)
    kan = model.blocks[0].mlp.kan
    assert (type(kan), kan.in_features, kan.out_features) == (FORMS[form], 768, 192)
    images, labels = torch.randn(4, 3, 32, 32, device=DEVICE), torch.arange(4, device=DEVICE)
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-4), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(images), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.5 and kan.basis.frequency.grad.any()


def test_feed_forward_without_a_hidden_width_is_one_kan_layer():
    block = kk.KANFeedForward(6)
    x = torch.randn(2, 6)
    assert torch.equal(block(x), block.kan(x)) and block(x).shape == (2, 6)
