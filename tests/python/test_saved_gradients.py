"""Under compressed_activations every operation keeps its gradient, and a Llama still saves half its memory."""

import gc
from contextlib import nullcontext

import peft
import pytest
import torch
import torch.nn.functional as F
from support import distance, same
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, LlamaConfig

import kernlet.peft  # noqa: F401
import kernlet.torch as kt

SIZE = 64


def compressed():
    return kt.compressed_activations(min_values=SIZE)


def eye(h):
    return torch.eye(SIZE, device=h.device)


def waves(h):
    return torch.arange(h.numel(), device=h.device).mul(12.9898).sin().view(h.shape)


def labels(h):
    return torch.arange(SIZE, device=h.device)


def heads(h):
    return h.view(1, 2, SIZE, -1)


def attention(h):
    return F.scaled_dot_product_attention(heads(h), heads(h.flip(0)), heads(h.flip(1))).reshape(h.shape)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h.abs()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].sign()


class Product(Norm):
    """It has the name of one of ours."""


def then(first, second):
    """Both save h."""
    return lambda h: first(h) + second(h)


def linear(h):
    return h @ eye(h).requires_grad_()


UNARY = (
    "abs asinh atan erf erfc frac reciprocal relu sigmoid sinc tanh selu hardswish hardtanh leaky_relu logsigmoid "
    "softplus softsign tanhshrink normalize elu"
)
ALONG_ROWS = "amax amin logsumexp logcumsumexp std var"
EXACT = {
    **{name: getattr(F, name, None) or getattr(torch, name) for name in UNARY.split()},
    **{name: lambda h, name=name: getattr(h, name)(-1) * eye(h) for name in ALONG_ROWS.split()},
    "exp": lambda h: (h / 100).exp(),
    "prod": lambda h: h[:, :4].prod(-1) * eye(h),
    "median": lambda h: h.median() * eye(h),
    "norm": lambda h: h.norm(dim=-1) * eye(h),
    "clamp": lambda h: h.clamp(-0.5, 0.5),
    "maximum": lambda h: torch.maximum(h, h.T),
    "division": lambda h: h.T / h,
    "atan2": lambda h: torch.atan2(h, h.T),
    "root of a square": lambda h: (h * h + 1e-12).sqrt(),
    "inverse root of a square": lambda h: h * (h.pow(2) + 1e-12).rsqrt(),
    "logarithm of a product": lambda h: (h * h.T).abs().log(),
    "logarithm of a softmax": lambda h: (h.softmax(-1) + 1e-9).log(),
    "norm of short rows": lambda h: (h.view(-1, 2) * h.view(-1, 2).pow(2).mean(-1, True).rsqrt()).view(h.shape),
    "inverse of a Gram matrix": lambda h: torch.linalg.inv(h.double() @ h.double().T).float(),
    "distances": lambda h: torch.cdist(h, h.flip(1)),
    "layer norm": lambda h: F.layer_norm(h, [SIZE]),
    "batch norm": lambda h: F.batch_norm(h, None, None, training=True),
    "group norm": lambda h: F.group_norm(h, 4),
    "max pool": lambda h: F.max_pool1d(h, 3, 1, 1),
    "attention": attention,
    "masked logsumexp": lambda h: h.masked_fill(eye(h) > 0, -1e9).logsumexp(-1) * eye(h),
    "mse": lambda h: F.mse_loss(h, h.detach() * (1 + 0.01 * waves(h)), reduction="none"),
    "l1": lambda h: F.l1_loss(h, h.detach() * (1 + 0.01 * waves(h)), reduction="none"),
    "huber": lambda h: F.huber_loss(h, h.detach() * (1 + 0.01 * waves(h)), reduction="none"),
    "bce": lambda h: F.binary_cross_entropy(h.sigmoid(), eye(h), reduction="none"),
    "bce of logits": lambda h: F.binary_cross_entropy_with_logits(h, eye(h), reduction="none"),
    "distillation": lambda h: F.kl_div(h.log_softmax(-1), (h.detach() * 1.01).softmax(-1), reduction="none"),
    "soft labels": lambda h: F.cross_entropy(h, (h.detach() * 1.01).softmax(-1)) * eye(h),
    "smoothed labels": lambda h: F.cross_entropy(h, labels(h), label_smoothing=0.1) * eye(h),
    "margin": lambda h: F.multi_margin_loss(h, labels(h)) * eye(h),
    "a Function": Norm.apply,
    "a Function named as ours": Product.apply,
    "a checkpoint": lambda h: checkpoint(lambda x: (x * x).sqrt(), h, use_reentrant=False),
    "a reentrant checkpoint": lambda h: checkpoint(lambda x: (x * x).sqrt(), h, use_reentrant=True),
    "exact first": then(torch.abs, F.silu),
    "exact last": then(F.silu, torch.abs),
    "a view is exact last": then(F.gelu, lambda h: h.T.abs()),
    "a Function is last": then(F.silu, Norm.apply),
    "a root follows the product": lambda h: then(lambda z: z @ eye(h), lambda z: (z + 1e-12).sqrt())(h * h),
    "in place": lambda h: (h * h).add_(1e-12).sqrt_(),
    "in place on a view": lambda h: ((z := h * h)[1:].sqrt_(), z)[1],
}
TOLERANT = {
    "silu": F.silu,
    "gelu": F.gelu,
    "mish": F.mish,
    "sin": torch.sin,
    "cos": torch.cos,
    "gate": lambda h: F.silu(h) * h.T,
    "square": lambda h: h**2,
    "rms norm": lambda h: h * (h.pow(2).mean(-1, True) + 1e-12).rsqrt(),
    "softmax": lambda h: h.softmax(-1),
    "softmax of columns": lambda h: h.masked_fill(eye(h) > 0, -torch.inf).softmax(0),
    "labels": lambda h: F.cross_entropy(h, labels(h)) * eye(h),
    "labels that are learnt": lambda h: F.cross_entropy(h.tanh() + 12 * eye(h), labels(h)) * eye(h),
    "picked labels": lambda h: h.log_softmax(-1).gather(-1, labels(h)[:, None]) * eye(h),
    "cosine": lambda h: F.cosine_similarity(h, h.T) * eye(h),
    "two factors": lambda h: h @ h.flip(0),
    "linear": linear,
    "convolution": lambda h: F.conv1d(h, (h / 9)[..., None]),
}


def gradients(operation, scale, device, feeds_a_layer=True):
    """Without and with compression, and the report."""
    start, mixing, weights = torch.randn(3, SIZE, SIZE, device=device)
    results = []
    for context in (nullcontext(), compressed()):
        leaf = (start * scale).requires_grad_()
        with context:
            h = leaf * 1
            y = operation(h)
            loss = ((y @ mixing if feeds_a_layer else y) * weights).sum()
        loss.backward()
        results.append(leaf.grad)
    return *results, context


@pytest.mark.parametrize("name", EXACT)
def test_what_is_not_known_to_tolerate_it_is_exact(name, device):
    for feeds_a_layer in (False, True):
        wanted, got, _ = gradients(EXACT[name], 2, device, feeds_a_layer)
        assert distance(got, wanted) < 1e-5


@pytest.mark.parametrize("name", TOLERANT)
@pytest.mark.parametrize("scale", [1e-3, 1, 30])
def test_what_is_compressed_keeps_its_gradient_at_any_scale(name, scale, device):
    wanted, got, report = gradients(TOLERANT[name], scale, device)
    assert distance(got, wanted) < 0.05
    assert report.compressed_bytes < report.original_bytes / 2


def test_a_loss_outside_the_block(device):
    start = torch.randn(SIZE, SIZE, device=device, requires_grad=True)
    with compressed():
        h = start * 1
        square = h * h
    assert distance(torch.autograd.grad(square.sqrt().sum(), start)[0], start.sign()) < 1e-5


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_straight_after_a_quantized_layer(is_reentrant, device):
    layer = kt.LinearNF4(SIZE, SIZE).to(device)
    wanted, got, _ = gradients(lambda h: checkpoint(torch.abs, layer(h), use_reentrant=is_reentrant), 1, device)
    same(got, wanted)


def test_a_stream_that_gains_nothing_is_not_counted(device):
    assert gradients(then(linear, torch.abs), 1, device)[2].original_bytes == 0


def test_a_change_in_place_while_a_tensor_waits_is_noticed():
    with compressed():
        h = torch.ones(SIZE, SIZE, requires_grad=True) * 1
        square = h * h
        h.add_(1)
        y = linear(square)
    with pytest.raises(ValueError, match="modified in place"):
        y.sum().backward()


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_gradient_penalty(is_inside, device):
    x, *weights = (each.requires_grad_() for each in torch.randn(3, SIZE, SIZE, device=device) / 3)

    def gradient(context):
        def penalty():
            return torch.autograd.grad(y, x, create_graph=True)[0].norm(dim=-1).sub(1).square().sum()

        with context:
            h = x @ weights[0]
            y = ((F.silu(h) * h) @ weights[1]).logsumexp(-1).sum()
            loss = penalty() if is_inside else None
        return torch.cat(torch.autograd.grad(loss if is_inside else penalty(), weights))

    assert 0 < distance(gradient(compressed()), gradient(nullcontext())) < 0.1


def test_a_compiled_function_is_exact(device):
    function = torch.compile(lambda h: (h * h).sqrt() * h, backend="aot_eager", fullgraph=True)
    wanted, got, _ = gradients(function, 1, device)
    same(got, wanted)


def test_an_error_ends_the_block():
    with pytest.raises(ZeroDivisionError), compressed():
        _ = 1 / 0
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def bytes_of_storages():
    storages = [each.untyped_storage() for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    return {each.data_ptr(): each.nbytes() for each in storages}


@pytest.fixture(scope="module")
def only_new_objects():
    """Going through those of the imported libraries would take a second each time."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("only_new_objects")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["full", "lora", "qlora", "traced qlora"])
def test_a_llama_saves_less_than_half(kind, attention, dtype, device):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 2, "vocab_size": 256}
    config = LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention).to(device)
    if "qlora" in kind:
        kt.quantize_model(model, "nf4")
    if kind != "full":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tokens = torch.randint(256, (1, 64), device=device)

    def step(context):
        before = bytes_of_storages()
        with FlopCounterMode(display=False) if "traced" in kind else nullcontext(), context:
            loss = model(tokens, labels=tokens).loss
        gc.collect()
        saved = sum(size for address, size in bytes_of_storages().items() if address not in before)
        trained = [each for each in model.parameters() if each.requires_grad]
        return saved, torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained)])

    plain, wanted = step(saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor))
    saved, got = step(kt.compressed_activations(min_values=4096))
    assert saved < plain / 2
    assert distance(got, wanted) < 0.05
