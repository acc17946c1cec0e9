import copy
import io

import pytest
import torch
from safetensors.torch import load_file
from support import DATA, distance, same
from torch import nn

import kernlet
from kernlet.torch import optim

GOLDEN = load_file(DATA / "bitsandbytes/cases_8bit.safetensors") | load_file(DATA / "bitsandbytes/adamw.safetensors")
SHAPES = [(70, 300), (4096,), (5, 3), ()]


class PlainLion(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            moment = self.state[p].setdefault("moment", torch.zeros_like(p))
            p.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * moment.lerp(p.grad, 0.1).sign())
            moment.lerp_(p.grad, 0.01)


RULES = {
    "adam": (optim.Adam, torch.optim.Adam, {"maximize": True}),
    "adamw": (optim.AdamW, torch.optim.AdamW, {"betas": (0.8, 0.95)}),
    "lion": (optim.Lion, PlainLion, {}),
    "sgd": (optim.SGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
    "nesterov": (optim.SGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
}


def parameters_on(device, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def train(optimizer, steps):
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for step in steps:
        generator = torch.Generator().manual_seed(step + 1)
        for each in parameters:
            each.grad = torch.randn(each.shape, generator=generator).to(each)
        optimizer.step()
    return flat(parameters)


def flat(parameters):
    return torch.cat([each.detach().flatten() for each in parameters])


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 2e-5), (8, 0.06)])
@pytest.mark.parametrize("rule", RULES)
def test_steps_follow_pytorch(rule, bits, tolerance, device):
    ours, theirs, settings = RULES[rule]
    settings = {"lr": 0.02, "weight_decay": 0.5, **settings}
    start = flat(parameters_on(device))
    got = train(ours(parameters_on(device), optim_bits=bits, **settings), range(6))
    assert distance(got - start, train(theirs(parameters_on(device), **settings), range(6)) - start) < tolerance


def test_which_moments_take_a_byte(device):
    large, exempt, small = parameters_on(device, torch.bfloat16, [(64, 1024), (64, 1024), (4095,)])
    optimizer = optim.AdamW8bit([large, exempt, small], unquantized=[exempt])
    train(optimizer, [0])
    sizes = [
        sum(t.nbytes for t in state.values() if torch.is_tensor(t)) / p.numel() for p, state in optimizer.state.items()
    ]
    assert sizes == [2 + 8 / 256, 8, 8]


@pytest.mark.parametrize("options", [{}, {"capturable": True}, {"is_paged": True}, {"optim_bits": 32}])
def test_resuming_gives_the_same_bits(options, device):
    shapes = [*SHAPES, (400, 300)]
    bits = {"optim_bits": options.get("optim_bits", 8)}
    wanted = train(optim.AdamW8bit(parameters_on(device, torch.bfloat16, shapes), 0.1, **bits), range(5))
    parameters = parameters_on(device, torch.bfloat16, shapes)
    first, file = optim.AdamW8bit(parameters, 0.1, **options), io.BytesIO()
    train(first, range(3))
    torch.save(first.state_dict(), file)
    same(train(copy.deepcopy(first), range(3, 5)), wanted)
    second = optim.AdamW8bit(parameters, **options)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location=device))
    same(train(second, range(3, 5)), wanted)
    assert second.state[parameters[-1]]["state1"].is_cuda == (device == "cuda" and "is_paged" not in options)


def their_state():
    moments = {key: GOLDEN[f"adamw8.step1.{key}"] for key in ("state1", "state2", "absmax1", "absmax2")}
    moments |= {"qmap1": GOLDEN["map.signed"], "qmap2": GOLDEN["map.unsigned"]}
    group = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01, "params": [0]}
    return {"state": {0: {"step": 1, "__bnb_optimizer_quant_state__": moments}}, "param_groups": [group]}


def test_it_goes_on_from_the_state_of_bitsandbytes(device):
    parameter = nn.Parameter(GOLDEN["adamw8.p1"].to(device, copy=True))
    optimizer = optim.AdamW8bit([parameter], lr=5.0)
    optimizer.load_state_dict(their_state())
    parameter.grad = GOLDEN["adamw8.g2"].to(device)
    optimizer.step()
    assert distance(parameter.cpu() - GOLDEN["adamw8.p1"], GOLDEN["adamw8.p2"] - GOLDEN["adamw8.p1"]) < 1e-3
    state = optimizer.state_dict()["state"][0]
    for moment in "12":
        assert distance(state["absmax" + moment], GOLDEN["adamw8.step2.absmax" + moment]) < 1e-4
        assert (state["state" + moment].cpu() != GOLDEN["adamw8.step2.state" + moment]).float().mean() < 0.01
    assert distance(state["qmap2"], GOLDEN["map.unsigned"]) < 1e-6


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("absmax1", torch.zeros(3), r"state 0's absmax1 is torch.float32 of shape \(3,\)"),
        ("state2", torch.zeros(4200), "state2 is torch.float32"),
        ("state1", torch.zeros(4200), "has the keys"),
        ("qmap1", torch.linspace(-1, 1, 256), "qmap1 is not the dynamic map"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(key, value, message):
    optimizer, saved = optim.AdamW8bit(parameters_on("cpu", shapes=[4200]), lr=0.5), their_state()
    train(optimizer, [0])
    untouched = copy.deepcopy(optimizer)
    saved["state"][0]["__bnb_optimizer_quant_state__"][key] = value
    with pytest.raises(kernlet.KernletError, match=message):
        optimizer.load_state_dict(saved)
    same(train(optimizer, [1]), train(untouched, [1]))


@pytest.mark.filterwarnings("ignore:the optimizer has skipped")
def test_a_gradient_that_is_not_finite_spoils_nothing(device):
    (parameter,) = parameters_on(device, shapes=[5000])
    optimizer = optim.Adam8bit([parameter])
    before = train(optimizer, [0])
    parameter.grad[:2] = torch.tensor([torch.nan, torch.inf])
    optimizer.step()
    assert (parameter == before).nonzero().flatten().tolist() == [0, 1]
    assert optimizer.skipped_values() == 2
    assert train(optimizer, [1]).isfinite().all()


def test_strided_parameters_and_those_that_miss_a_step(device):
    def trained(make):
        first, second = parameters_on(device, shapes=[(70, 300)] * 2)
        parameters = [first, nn.Parameter(second.detach().T)]
        optimizer = make(parameters)
        parameters[0].grad = torch.ones_like(first)
        optimizer.step()
        return train(optimizer, range(2))

    assert distance(trained(optim.AdamW), trained(torch.optim.AdamW)) < 1e-6


def test_autograd_notices_a_step():
    (parameter,) = parameters_on("cpu", shapes=[8])
    loss = parameter.square().sum()
    train(optim.Lion([parameter]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bad_settings_and_parameters_are_named():
    for options, message in [
        ({"lr": -1}, "learning_rate is -1"),
        ({"betas": (0.9, 1)}, "beta2 is 1"),
        ({"optim_bits": 4}, "optim_bits is 4"),
        ({"amsgrad": True}, "amsgrad"),
        ({"is_paged": True, "capturable": True}, "both set"),
    ]:
        with pytest.raises(kernlet.KernletError, match=message):
            optim.AdamW(parameters_on("cpu"), **options)
    with pytest.raises(TypeError, match="float64"):
        train(optim.AdamW(parameters_on("cpu", torch.float64)), [0])
    table = nn.Embedding(4, 4, sparse=True)
    table(torch.tensor(1)).sum().backward()
    with pytest.raises(kernlet.UnsupportedError, match="sparse"):
        optim.AdamW(table.parameters()).step()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_a_graph_replays_steps_with_a_changing_rate():
    def run(uses_graph):
        parameters, rate = parameters_on("cuda"), torch.tensor(0.1, device="cuda")
        optimizer, graph = optim.AdamW8bit(parameters, rate, capturable=uses_graph), torch.cuda.CUDAGraph()
        train(optimizer, [0])
        if uses_graph:
            with torch.cuda.graph(graph):
                optimizer.step()
        for _ in range(3):
            rate *= 0.5
            graph.replay() if uses_graph else optimizer.step()
        return flat(parameters)

    same(run(True), run(False))


def moved_by(make, gradient_of, steps, device):
    parameter = nn.Parameter(torch.zeros(4096, device=device))
    optimizer, generator = make([parameter], lr=1e-3), torch.Generator().manual_seed(0)
    for step in range(steps):
        parameter.grad = gradient_of(step, torch.randn(4096, generator=generator) + 0.3).to(device)
        optimizer.step()
    return parameter[1::8]


def stopping(step, gradient):
    gradient[1::8] *= step == 0
    return gradient


def growing(step, gradient):
    gradient[1::8] *= 0.03 if step < 200 else 0.12
    return gradient


@pytest.mark.parametrize(("gradient_of", "tolerance"), [(stopping, 0.25), (growing, 0.08)])
def test_moments_follow_changes_that_are_smaller_than_a_cell(gradient_of, tolerance, device):
    got, wanted = (moved_by(make, gradient_of, 700, device) for make in (optim.Adam8bit, torch.optim.Adam))
    assert distance(got, wanted) < tolerance


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (optim.AdamW, {"momentum": 0.9, "dampening": 0.5, "nesterov": True}),
        (optim.Lion, {"momentum": 0.5, "eps": -1}),
        (optim.SGD, {"betas": (0.5, 0.5), "decoupled_weight_decay": True}),
    ],
)
def test_keys_of_other_optimizers_mean_nothing(make, keys):
    groups = ({"params": parameters_on("cpu"), **each} for each in (keys, {}))
    same(*(train(make([group], weight_decay=0.1), range(3)) for group in groups))


def test_adam_decouples_the_decay_of_a_group_that_says_so():
    group = {"params": parameters_on("cpu"), "decoupled_weight_decay": True}
    wanted = train(optim.AdamW(parameters_on("cpu"), weight_decay=0.5), range(3))
    same(train(optim.Adam([group], weight_decay=0.5), range(3)), wanted)


@pytest.mark.parametrize(("start", "gradient"), [(1.0, torch.nan), (65504.0, -1.0)])
def test_a_skipped_value_is_warned_of(start, gradient, device):
    parameter = nn.Parameter(torch.full((3,), start, dtype=torch.float16, device=device))
    parameter.grad = torch.tensor([0, gradient, 0], dtype=torch.float16, device=device)
    optimizer = optim.SGD([parameter], lr=100.0)

    def step_twice():
        for _ in range(2):
            optimizer.step()
            assert parameter.tolist() == [start] * 3  # Reading it waits for the GPU.

    with pytest.warns(RuntimeWarning, match="skipped . updates") as caught:
        step_twice()
    assert (len(caught), optimizer.skipped_values()) == (1, 2)
