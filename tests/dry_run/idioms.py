"""Trainings in the ways of research code, which a replay must follow and must not take for mistakes."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tests.dry_run.cases import (
    LENGTH,
    ROWS,
    TOKENS,
    WIDTH,
    Net,
    classify,
    language,
    later,
    layer,
    masked_mean,
    mlp,
    next_token,
    over_tokens,
    points,
    pooled,
    text,
    train,
)

MISTAKES, LOOK_ALIKES = {}, {}


def case(name, training, rule=None):
    (MISTAKES if rule else LOOK_ALIKES)[name] = (training, rule, "")


def divided_in_place(model, x, y):
    scores = model(x)
    scores /= 2
    return F.cross_entropy(scores, y)


class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(4, 4))

    def forward(self, scores, labels):
        hits = (scores.argmax(1) == labels).sum(0, keepdim=True)
        return (scores - self.centres[labels]).square().mean(), hits


def with_centres(compute):
    def loss(model, x, y):
        scores = model["scorer"](x)
        return F.cross_entropy(scores, y) + 0.01 * model["centres"](scores, y)[0]

    train(nn.ModuleDict({"scorer": Net(compute, net=mlp()), "centres": Centres()}), points(), loss)


def with_codebook(prepare):
    """The model returns only its loss, and its last layer reads no data."""

    def compute(model, x, y):
        features = model.net(prepare(x))
        return F.cross_entropy(features @ model.project(model.codes.weight).T, y)

    model = Net(compute, net=mlp(outputs=8), codes=nn.Embedding(4, 8), project=nn.Linear(8, 8))
    train(model, points(), lambda m, x, y: m(x, y))


def with_a_set():
    """The order of the second input means nothing."""
    model = Net(lambda m, x, others: m.net(x) + m.embed(others).mean(0), net=mlp(), embed=nn.Embedding(TOKENS, 4))
    train(model, points(), lambda m, x, y: F.cross_entropy(m(x, torch.randint(TOKENS, (32,))), y))


class Rows(dict):
    """Its length and its `[]` are about rows."""

    __getattr__ = dict.__getitem__

    def __len__(self):
        return 5000

    def __setitem__(self, row, values):
        self.x[row] = values


class Fields(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


def in_a_dictionary(kind):
    train(Net(lambda m, batch: m.net(batch.x), net=mlp()), points(), lambda m, x, y: F.cross_entropy(m(kind(x=x)), y))


def with_own_generator(prepare):
    generator = torch.Generator().manual_seed(0)
    classify(lambda m, x: m.net(prepare(x) + 0.1 * torch.randn(x.shape, generator=generator)))


def mixup_inside():
    def compute(model, x, y):
        partners = torch.randperm(len(x))
        return model.net(0.8 * x + 0.2 * x[partners]), y[partners]

    def loss(model, x, y):
        scores, other_labels = model(x, y)
        return 0.8 * F.cross_entropy(scores, y) + 0.2 * F.cross_entropy(scores, other_labels)

    train(Net(compute, net=mlp()), points(), loss)


def two_views_compared():
    def compute(model, x):
        views = F.normalize(model.net(torch.cat([x + 0.1, x - 0.1])))
        return 5 * (views @ views.T)[~torch.eye(32).bool()].view(32, -1)

    partners = torch.cat([torch.arange(16) + 15, torch.arange(16)])
    train(Net(compute, net=mlp()), points(), lambda m, x, y: F.cross_entropy(m(x), partners))


def with_an_auxiliary_head():
    model = Net(lambda m, x: (m.net(x), m.auxiliary(x)) if m.training else m.net(x), net=mlp(), auxiliary=mlp())
    train(model, points(), lambda m, x, y: sum(F.cross_entropy(scores, y) for scores in m(x)))


def batch_in_an_attribute():
    def loss(model, x, y):
        model.batch = x
        return F.cross_entropy(model(None), y)

    train(Net(lambda m, _: m.net(m.batch), net=mlp()), points(), loss)


def shrinks_its_weights(model, x):
    model.net[0].weight.data.mul_(0.999)
    return model.net(x)


class Scaled(list):
    def __init__(self, x, scale):
        super().__init__([x])
        self.scale = scale


def in_a_list():
    model = Net(lambda m, batch: m.net(batch[0]) * batch.scale, net=mlp())
    train(model, points(), lambda m, x, y: F.cross_entropy(m(Scaled(x, 2)), y))


def with_carried_states():
    def compute(model, ids, states):
        return model.head(model.block(model.embed(ids))) + 0.01 * sum(states).mean()

    model = over_tokens(compute, block=layer(batch_first=False))
    optimizer = torch.optim.Adam(model.parameters())
    for ids in itertools.cycle(text().split(16)):
        optimizer.zero_grad()
        next_token(lambda inputs: model(inputs, list(torch.randn(4, 1, 16, 8))), ids).backward()
        optimizer.step()


def counting():
    ids = (torch.randint(TOKENS, (ROWS, 1)) + torch.arange(LENGTH + 1)) % TOKENS
    model = over_tokens(lambda m, x: m.head(m.rnn(m.embed(x))[0]), rnn=nn.GRU(WIDTH, WIDTH, batch_first=True))
    train(model, [ids], next_token)


def adagrad_with_a_first_accumulator():
    model = nn.Sequential(nn.Linear(WIDTH, 256), nn.Linear(256, 256), nn.Linear(256, 4))
    train(model, points(), lr=0.15, make_optimizer=partial(torch.optim.Adagrad, initial_accumulator_value=0.1))


class MakesItsStateOnce(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})
        for weight in weights:
            self.state[weight]["momentum"] = torch.zeros_like(weight)

    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            weight.data -= group["lr"] * self.state[weight]["momentum"].lerp_(weight.grad, 0.1)


class WarmsUpInside(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            self.state[weight]["step"] = self.state[weight].get("step", 0) + 1
            weight.data -= group["lr"] * self.state[weight]["step"] / 20_000 * weight.grad.sign()


def scales_its_gradients():
    """The replay does not see what happens between backward and the step."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-7)
    x, y = points()
    for rows in itertools.cycle(torch.arange(ROWS).split(32)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        for weight in model.parameters():
            weight.grad *= 3e6
        optimizer.step()


def before_each_step(adjust, make_optimizer):
    model = mlp()
    optimizer = make_optimizer(model.parameters())
    x, y = points()
    for step, rows in enumerate(itertools.cycle(torch.arange(ROWS).split(32))):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        adjust(optimizer.param_groups[0], step)
        optimizer.step()


def clip_by_value(group, step):
    nn.utils.clip_grad_value_(group["params"], 1e-5)


def clip_by_hand(group, step):
    for weight in group["params"]:
        weight.grad.clamp_(-1e-6, 1e-6)


def warm_up_by_epoch(group, step):
    group["lr"] = 1e-8 + 1e-4 * (step // 5000)


def decay_by_hand(group, step):
    group["lr"] = 1e-8 * 0.999**step


def shares_its_optimizer():
    """The second loss is recorded first. It cannot fall, so every rate is tried on it."""
    first, second = mlp(), mlp()
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.1)
    x, y = points()
    for rows in itertools.cycle(torch.arange(ROWS).split(32)):
        optimizer.zero_grad()
        F.cross_entropy(first(x[rows]), y[rows]).backward()
        (100 + F.cross_entropy(second(x[rows]), y[rows])).backward()
        optimizer.step()


def sentence_autoencoder(model, ids):
    embedded = model.embed(ids)
    _, summary = model.encoder(embedded)
    return model.head(model.decoder(embedded, summary)[0])


def recurrent():
    return nn.GRU(WIDTH, WIDTH, batch_first=True)


def denoiser(mask):
    """The encoder looks the whole text up after the decoder has looked up its part."""

    def compute(model, source, target):
        embedded = model.embed(target)
        return model.head(model.both(model.embed(source), embedded, tgt_mask=mask))

    model = over_tokens(compute, both=nn.Transformer(WIDTH, 2, 1, 1, 32, batch_first=True))
    train(model, [text()], lambda m, ids: next_token(partial(m, ids * (torch.arange(LENGTH + 1) > 0)), ids))


def convolves_into_padding(model, ids, mask):
    return model.head(masked_mean(model.conv(model.embed(ids).mT).mT, mask))


def text_cnn(model, ids, mask):
    return model.head(model.conv(model.embed(ids).mT).relu().amax(2))


def with_a_side_input(join):
    model = Net(lambda m, x, side: m.net(join(m, x, m.side(side))), net=mlp(), side=nn.Linear(2, WIDTH))
    train(model, points(), lambda m, x, y: F.cross_entropy(m(x, torch.randn(len(x), 2)), y))


def searches_its_input():
    def compute(model, ids, marks):
        places = [{mark: place for place, mark in enumerate(row)}[0] for row in marks.tolist()]
        return model.head(model.embed(ids)[range(len(ids)), places])

    ids = text()
    marks = torch.arange(ids.shape[1]) - torch.randint(ids.shape[1], (len(ids), 1))
    train(over_tokens(compute, 4), (ids, marks), lambda m, ids, marks: F.cross_entropy(m(ids, marks), ids[:, 0] % 4))


def stacks_both_ends_of_each_edge():
    def compute(model, neighbours):
        return model.score(torch.cat(model.read(neighbours).relu().mean(1).chunk(2), 1))

    model = Net(compute, read=nn.Linear(3, 8), score=nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    while True:
        neighbours = torch.randn(40, 10, 3)
        optimizer.zero_grad()
        F.mse_loss(model(neighbours), neighbours[:20, :, :1].mean(1)).backward()
        optimizer.step()


def batches_its_graphs_itself():
    def compute(model, graphs):
        return model.head(torch.stack([model.read(nodes).relu().sum(0) for nodes in graphs]))

    model = Net(compute, read=nn.Linear(4, 8), head=nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    while True:
        graphs = [torch.randn(8, 4) for _ in range(8)]
        optimizer.zero_grad()
        F.mse_loss(model(graphs), torch.stack(graphs)[:, :, :1].sum(1)).backward()
        optimizer.step()


def pools_over_zeros(model, ids, mask):
    return model.head((model.embed(ids) * mask[..., None]).mean(1))


def retrieval():
    queries, _ = points()
    passages = 0.2 * queries + torch.randn_like(queries)
    encoder = nn.Sequential(mlp(outputs=128), nn.LayerNorm(128))
    train(encoder, (queries, passages), lambda m, x, y: F.cross_entropy(m(x) @ m(y).T, torch.arange(len(x))))


case("attention over the batch, beside many states", with_carried_states, "samples-mixed")
case("tokens that count up", counting)
case("a sentence autoencoder", lambda: language(sentence_autoencoder, encoder=recurrent(), decoder=recurrent()))
case("a denoiser", partial(denoiser, later()))
case("a denoiser with no causal mask", partial(denoiser, None), "future-leak")
case("a convolution at the edge", lambda: pooled(convolves_into_padding, conv=nn.Conv1d(WIDTH, WIDTH, 3, padding=1)))
case("a convolution that shortens the text", lambda: pooled(text_cnn, conv=nn.Conv1d(WIDTH, WIDTH, 3)))
case(
    "a maximum over the padding",
    lambda: pooled(text_cnn, conv=nn.Conv1d(WIDTH, WIDTH, 1)),
    "padding-changes-output",
)
case("a branch that a factor switches off", partial(with_a_side_input, lambda m, x, side: x + 0 * side))
case("a branch that is lost", partial(with_a_side_input, lambda m, x, side: x), "input-ignored")
case(
    "a branch that is dead", partial(with_a_side_input, lambda m, x, side: x + 2 * (side - 99).relu()), "input-ignored"
)
case("searches its input", searches_its_input)
case("stacks both ends of each edge", stacks_both_ends_of_each_edge)
case("batches its graphs itself", batches_its_graphs_itself)
case("pools over zeros", lambda: pooled(pools_over_zeros))
case("dot products of samples", retrieval)
case("dropout that is meant to stay on", lambda: classify(lambda m, x: m.net(F.dropout(x, 0.2, training=True))))
case("Adagrad with a first accumulator", adagrad_with_a_first_accumulator)
case("an optimizer that makes its state once", lambda: train(mlp(), points(), make_optimizer=MakesItsStateOnce))
case("an optimizer that warms up inside", lambda: train(mlp(), points(), lr=5e-5, make_optimizer=WarmsUpInside))
case("scales its gradients", scales_its_gradients)
case("clips by value", partial(before_each_step, clip_by_value, partial(torch.optim.SGD, lr=100.0)))
case("clips by hand", partial(before_each_step, clip_by_hand, partial(torch.optim.SGD, lr=100.0)))
case("warms up by hand", partial(before_each_step, warm_up_by_epoch, partial(torch.optim.Adam, lr=1e-8)))
case("decays a tiny rate by hand", partial(before_each_step, decay_by_hand, torch.optim.Adam), "cannot-fit-one-batch")
case(
    "a tiny rate in a group",
    lambda: train(mlp(), points(), make_optimizer=lambda each, lr: torch.optim.Adam([{"params": each, "lr": 1e-8}])),
    "cannot-fit-one-batch",
)
case("two losses share an optimizer", shares_its_optimizer)
case("mixup inside the model", mixup_inside)
case("two views compared", two_views_compared)
case(
    "attention over the batch by hand", lambda: classify(lambda m, x: m.net((x @ x.T).softmax(1) @ x)), "samples-mixed"
)
case("an auxiliary head", with_an_auxiliary_head)
case("labels in eval mode", lambda: classify(lambda m, x: m.net(x) if m.training else m.net(x).argmax(1)))
case("the batch in an attribute", batch_in_an_attribute)
case("a pass shrinks the weights", lambda: classify(shrinks_its_weights))
case("a list of its own", in_a_list)
case("TorchScript", lambda: train(torch.jit.script(mlp()), points()))
case("a generator of its own", partial(with_own_generator, lambda x: x))
case("mixed, with a generator of its own", partial(with_own_generator, lambda x: x - x.mean(0)), "samples-mixed")
case("scores are divided in place", lambda: train(mlp(), points(), divided_in_place))
case("a loss with weights", partial(with_centres, lambda m, x: m.net(x)))
case("mixed before a loss with weights", partial(with_centres, lambda m, x: m.net(x - x.mean(0))), "samples-mixed")
case("a codebook", partial(with_codebook, lambda x: x))
case("mixed before a codebook", partial(with_codebook, lambda x: x - x.mean(0)), "samples-mixed")
case("an input that is a set", with_a_set)
case("a dictionary of rows", partial(in_a_dictionary, Rows))
case("a dictionary of attributes", partial(in_a_dictionary, Fields))
