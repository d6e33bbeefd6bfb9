"""Small trainings, each with one mistake or with something that only looks like one."""

import io
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

MISTAKES, LOOK_ALIKES = {}, {}
"""By name: the training, and for a mistake its rule and some words of the finding."""
WIDTH, TOKENS, LENGTH, ROWS = 16, 24, 10, 512


def case(name, training, rule=None, says=""):
    (MISTAKES if rule else LOOK_ALIKES)[name] = (training, rule, says)


class Net(nn.Module):
    def __init__(self, compute, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, extra=None):
        return self.compute(self, x) if extra is None else self.compute(self, x, extra)


def train(model, data, loss=None, lr=3e-3, batch=16, make_optimizer=torch.optim.Adam, warm_up=0):
    loss = loss or (lambda model, *batch: F.cross_entropy(model(*batch[:-1]), batch[-1]))
    optimizer = make_optimizer([each for each in model.parameters() if each.requires_grad], lr=lr)
    schedule = warm_up and torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / warm_up))
    while True:
        for rows in DataLoader(TensorDataset(*data), batch, shuffle=True, drop_last=True):
            optimizer.zero_grad()
            loss(model, *rows).backward()
            optimizer.step()
            if schedule:
                schedule.step()


def points():
    labels = torch.randint(4, (ROWS,))
    return torch.randn(4, WIDTH)[labels] + torch.randn(ROWS, WIDTH), labels


def text():
    return (torch.randint(1, 4, (ROWS, LENGTH + 1)).cumsum(1) * 5 + torch.randint(20, (ROWS, 1))) % (TOKENS - 1) + 1


def padded():
    mask = torch.arange(LENGTH) < torch.randint(4, LENGTH + 1, (ROWS, 1))
    ids = text()[:, :LENGTH] * mask
    return ids, mask, ids[:, 0] % 4


def mlp(*middle, outputs=4):
    return nn.Sequential(nn.Linear(WIDTH, 64), *middle, nn.GELU(), nn.Linear(64, outputs))


def layer(**options):
    return nn.TransformerEncoderLayer(WIDTH, 2, 32, **{"batch_first": True, **options})


def over_tokens(compute, outputs=TOKENS, **parts):
    return Net(compute, **{"embed": nn.Embedding(TOKENS, WIDTH), "head": nn.Linear(WIDTH, outputs), **parts})


def next_token(model, ids):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def later(length=LENGTH):
    return torch.ones(length, length).triu(1).bool()


def classify(compute, **parts):
    train(Net(compute, **{"net": mlp(), **parts}), points())


def language(compute, loss=next_token, **parts):
    train(over_tokens(compute, **parts), [text()], loss)


def pooled(compute, **parts):
    train(over_tokens(compute, 4, **parts), padded())


def masked_mean(hidden, mask):
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Experts(nn.Module):
    """Each takes a limited number of the batch's tokens, the surest first."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 4), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, hidden):
        flat = hidden.flatten(0, -2)
        (weights, choices), mixed = self.router(flat).softmax(-1).max(-1), flat.clone()
        for number, expert in enumerate(self.experts):
            order = weights.argsort(descending=True)
            taken = order[choices[order] == number][: len(flat) // 6]
            mixed[taken] = flat[taken] + weights[taken, None] * expert(flat[taken])
        return mixed.view_as(hidden)


class Features(nn.Module):
    def __init__(self, kept_as):
        super().__init__()
        self.net = mlp()
        if kept_as == "buffer":
            self.register_buffer("projection", torch.randn(WIDTH, WIDTH) / 4)
        else:
            self.projection = torch.randn(WIDTH, WIDTH) / 4 if kept_as == "random" else torch.eye(WIDTH).flip(0)

    def forward(self, x):
        return self.net(x @ self.projection)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.net = [nn.Linear(WIDTH, WIDTH)], mlp()

    def forward(self, x):
        return self.net(self.first[0](x))


def running_mean(model, x):
    if model.training:
        model.mean = 0.9 * model.mean + 0.1 * (x.mean(0) + 1)
    return model.net(x - model.mean)


def carried(model, ids):
    hidden, state = model.rnn(model.embed(ids), model.state)
    model.state = state.detach()
    return model.head(hidden)


def packed(is_separated):
    positions = (torch.arange(LENGTH) % 5).expand(ROWS, LENGTH)
    documents = torch.arange(LENGTH) // 5
    mask = later() | (documents[:, None] != documents) if is_separated else later()

    def compute(model, ids, positions):
        return model.head(model.block(model.embed(ids) + model.place(positions), mask))

    model = over_tokens(compute, block=layer(), place=nn.Embedding(5, WIDTH))
    train(model, [text(), positions], lambda model, ids, at: next_token(partial(model, extra=at), ids))


def pretrained(is_reset, relabelled=0):
    data, model, file = points(), mlp(nn.LayerNorm(64)), io.BytesIO()
    weights = list(model.parameters())
    for _ in range(30):
        for weight, gradient in zip(
            weights, torch.autograd.grad(F.cross_entropy(model(data[0]), data[1]), weights), strict=True
        ):
            weight.data -= 0.3 * gradient
    torch.save(model.state_dict(), file)
    model = mlp(nn.LayerNorm(64))
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    if is_reset:
        nn.init.normal_(model[-1].weight, std=0.002)
    labels = data[1].clone()
    labels[:relabelled] = labels[:relabelled].roll(1)
    train(model, (data[0], labels))


def another_tokenizer():
    def build():
        return over_tokens(lambda m, ids: m.head(m.embed(ids)))

    file = io.BytesIO()
    torch.save(build().state_dict(), file)  # These weights know as little of the text as trained ones would.
    model = build()
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    train(model, [text()], next_token)


def sequence_first():
    model = over_tokens(lambda m, ids: m.head(m.block(m.embed(ids), later())), block=layer(batch_first=False))
    train(
        model, [text()], lambda m, ids: F.cross_entropy(m(ids.T[:-1]).flatten(0, 1), ids.T[1:].flatten()), batch=LENGTH
    )


def prefix_model():
    mask = later() & (torch.arange(LENGTH) >= 6)

    def loss(model, ids):
        targets = ids[:, 1:].masked_fill(torch.arange(LENGTH) < 5, -100)
        return F.cross_entropy(model(ids[:, :-1]).transpose(1, 2), targets)

    language(lambda m, ids: m.head(m.block(m.embed(ids), mask)), loss, block=layer())


def masked_model():
    def loss(model, ids):
        is_hidden = torch.rand(ids.shape) < 0.2
        return F.cross_entropy(model(ids * ~is_hidden).flatten(0, 1), ids.masked_fill(~is_hidden, -100).flatten())

    language(lambda m, ids: m.head(m.block(m.embed(ids))), loss, block=layer())


def translator():
    def compute(model, source, target):
        return model.head(model.both(model.embed(source), model.embed(target), tgt_mask=later()))

    model = over_tokens(compute, both=nn.Transformer(WIDTH, 2, 1, 1, 32, batch_first=True))
    train(model, [text()], lambda model, ids: next_token(partial(model, ids[:, 1:].flip(1)), ids))


def pairs():
    def compute(model, left, right):
        return F.normalize(model.left(left)) @ F.normalize(model.right(right)).T * 5

    x, model = points()[0], Net(compute, left=mlp(outputs=8), right=mlp(outputs=8))
    train(model, [x, x.flip(1)], lambda model, *both: F.cross_entropy(model(*both), torch.arange(16)))


def graph():
    def compute(model, x, edges):
        return model.net(x + torch.zeros_like(x).index_add(0, edges[0], x[edges[1]]) / 4)

    model = Net(compute, net=mlp())
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    x, labels = points()
    while True:
        nodes = torch.randint(ROWS, (40,))
        optimizer.zero_grad()
        F.cross_entropy(model(x[nodes], torch.randint(40, (2, 120))), labels[nodes]).backward()
        optimizer.step()


def autoencoder():
    def compute(model, x):
        mean, spread = model.encode(x).chunk(2, -1)
        return model.decode(mean + spread.exp() * torch.randn_like(mean)), mean, spread

    def loss(model, x, _):
        made, mean, spread = model(x)
        return F.mse_loss(made, x) + 0.1 * (mean**2 + (2 * spread).exp() - 2 * spread).mean()

    train(Net(compute, encode=mlp(outputs=8), decode=nn.Linear(4, WIDTH)), points(), loss)


def diffusion(uses_time=True):
    def compute(model, x, time):
        with_time = x + model.time(time[:, None])
        return model.net(with_time if uses_time else x)

    def loss(model, x, _):
        time, noise = torch.rand(len(x)), torch.randn_like(x)
        return F.mse_loss(model(torch.lerp(x, noise, time[:, None]), time), noise)

    model = Net(compute, net=mlp(outputs=WIDTH), time=nn.Linear(1, WIDTH))
    nn.init.zeros_(model.net[-1].weight)
    train(model, points(), loss, warm_up=100_000 * uses_time)


def adversarial():
    generator, critic, real = mlp(outputs=WIDTH), mlp(outputs=1), points()[0]
    optimizers = [torch.optim.Adam(each.parameters(), 1e-3) for each in (critic, generator)]
    while True:
        for turn, optimizer in enumerate(optimizers):
            made = generator(torch.randn(16, WIDTH))
            loss = F.softplus(-critic(made if turn else real[torch.randint(ROWS, (16,))])).mean()
            optimizer.zero_grad()
            (loss if turn else loss + F.softplus(critic(made.detach())).mean()).backward()
            optimizer.step()


def policy_gradient():
    def loss(model, x, best):
        choices = torch.distributions.Categorical(logits=model(x))
        action = choices.sample()
        return -(choices.log_prob(action) * ((action == best).float() - 0.25)).mean()

    train(mlp(), points(), loss, lr=3e-4)


def in_bfloat16():
    def loss(model, ids):
        with torch.autocast("cpu", torch.bfloat16):
            return next_token(model, ids)

    language(lambda m, ids: m.head(m.experts(m.block(m.embed(ids), later()))), loss, block=layer(), experts=Experts())


def two_views():
    def loss(model, x, _):
        views = F.normalize(model(x.repeat(2, 1) + 0.1 * torch.randn(32, WIDTH)))
        return F.cross_entropy((views @ views.T * 10).fill_diagonal_(-1e9), torch.arange(32).roll(16))

    train(mlp(outputs=8), points(), loss)


def slow_convolutions():
    model = nn.Sequential(nn.Conv1d(1, 8, 3), nn.ReLU(), nn.Conv1d(8, 8, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    train(model, [torch.randn(ROWS, 1, 64), torch.randint(8, (ROWS,))], lr=1e-3, make_optimizer=torch.optim.SGD)


def regress(model, shift=0.0):
    x = points()[0]
    train(model, [x, x[:, :1] + shift], lambda model, x, y: F.mse_loss(model(x), y))


def tied():
    model = over_tokens(lambda m, ids: m.head(3 * m.embed(ids)))
    model.head.weight = model.embed.weight
    train(model, [text()], next_token)


def without_a_loader():
    model, ids = over_tokens(lambda m, x: m.head(m.rnn(m.embed(x))[0]), rnn=nn.LSTM(WIDTH, WIDTH)), text()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    while True:
        optimizer.zero_grad()
        next_token(model, ids[torch.randint(ROWS, (16,))]).backward()
        optimizer.step()


def attend(mask):
    return lambda m, ids: m.head(m.block(m.embed(ids), mask))


def attend_to_real(sense=True, pool=masked_mean):
    def compute(model, ids, mask=None):
        mask = ids != 0 if mask is None else mask
        hidden = ~mask if sense else mask & (torch.arange(LENGTH) > 0)
        return model.head(pool(model.block(model.embed(ids), src_key_padding_mask=hidden), mask))

    return compute


def plain_mean(hidden, mask):
    return hidden.mean(1)


def convolve(left):
    return lambda m, ids: m.head(m.conv(F.pad(m.embed(ids).mT, (left, 2 - left))).mT)


case(
    "attention over the batch",
    lambda: language(lambda m, x: m.head(m.block(m.embed(x))), block=layer(batch_first=False)),
    "samples-mixed",
    "block.self_attn",
)
case("recurrence over the batch", without_a_loader, "samples-mixed", "rnn (LSTM)")
case(
    "view for a transpose",
    lambda: train(Net(lambda m, x: m.net(x.T.reshape(x.shape)), net=mlp()), points(), batch=12),
    "samples-mixed",
)
case("mean of the batch", lambda: classify(lambda m, x: m.net(x - x.mean(0).detach())), "samples-mixed")
case(
    "mean of the batch, of few features",
    lambda: classify(lambda m, x: m.net(x) - m.net(x).mean(0)),
    "samples-mixed",
    '"mean"',
)
case("no causal mask", lambda: language(attend(None), block=layer()), "future-leak", "block.self_attn")
case(
    "mask off by one",
    lambda: language(attend(torch.ones(LENGTH, LENGTH).triu(2).bool()), block=layer()),
    "future-leak",
    "block.self_attn",
)
case("centred convolution", lambda: language(convolve(1), conv=nn.Conv1d(WIDTH, WIDTH, 3)), "future-leak")
case(
    "bidirectional recurrence",
    lambda: language(
        lambda m, x: m.head(m.rnn(m.embed(x))[0]), rnn=nn.GRU(WIDTH, 8, batch_first=True, bidirectional=True)
    ),
    "future-leak",
    "rnn (GRU)",
)
case("documents see each other", partial(packed, False), "future-leak", "packed")
case(
    "inverted padding mask",
    lambda: pooled(attend_to_real(sense=False), block=layer()),
    "padding-changes-output",
    "block.self_attn",
)
case("mean over padding", lambda: pooled(attend_to_real(pool=plain_mean), block=layer()), "padding-changes-output")
case(
    "mean over padding, own mask",
    lambda: train(over_tokens(attend_to_real(pool=plain_mean), 4, block=layer()), padded()[::2]),
    "padding-changes-output",
)
case("time is not used", partial(diffusion, False), "input-ignored", "computes with extra")
case(
    "norm over one value",
    lambda: train(nn.Sequential(mlp(outputs=1), nn.LayerNorm(1), nn.Linear(1, 4)), points()),
    "input-ignored",
    "any input",
)
case("rate far too low", lambda: train(mlp(), points(), lr=1e-8), "cannot-fit-one-batch", "but does at")
case(
    "rate far too high",
    lambda: train(
        mlp(outputs=1),
        [points()[0], torch.randn(ROWS, 1)],
        lambda m, x, y: F.mse_loss(m(x), y),
        5.0,
        make_optimizer=torch.optim.SGD,
    ),
    "cannot-fit-one-batch",
    "but does at",
)
case(
    "targets out of reach",
    lambda: regress(nn.Sequential(mlp(outputs=1), nn.Sigmoid()), 50.0),
    "cannot-fit-one-batch",
    "any learning rate",
)
case("large tied embedding", tied, "initial-loss-off", "far above")
case("loaded for another tokenizer", another_tokenizer, "initial-loss-off", "were loaded")
case("reset after loading", partial(pretrained, True), "initial-loss-off", "were loaded")
case(
    "dropout in eval mode",
    lambda: classify(lambda m, x: m.net(F.dropout(x, 0.2))),
    "evaluation-not-repeatable",
    "drops out",
)
case(
    "layer built in forward",
    lambda: classify(lambda m, x: m.net(nn.Linear(WIDTH, WIDTH)(x))),
    "evaluation-not-repeatable",
    "new layer",
)
case("random attribute", lambda: train(Features("random"), points()), "checkpoint-incomplete", "projection")
case("layers in a list", lambda: train(Listed(), points()), "checkpoint-incomplete", "first[0].weight")
case(
    "statistics in an attribute",
    lambda: classify(running_mean, mean=torch.zeros(WIDTH)),
    "checkpoint-incomplete",
    "mean",
)

case("batch norm and dropout", lambda: train(mlp(nn.BatchNorm1d(64), nn.Dropout(0.3)), points()))
case("matrix of pairs", pairs)
case("experts with a capacity", lambda: language(lambda m, x: m.head(m.experts(m.embed(x))), experts=Experts()))
case("one big graph", graph)
case("sequence first", sequence_first)
case("causal attention", lambda: language(attend(later()), block=layer()))
case("causal convolution", lambda: language(convolve(2), conv=nn.Conv1d(WIDTH, WIDTH, 3)))
case("bidirectional encoder", masked_model)
case("prefix model", prefix_model)
case("translator", translator)
case("documents kept apart", partial(packed, True))
case("carried state", lambda: language(carried, rnn=nn.GRU(WIDTH, WIDTH, batch_first=True), state=None))
case("masked mean", lambda: pooled(attend_to_real(), block=layer()))
case(
    "sum of zero padding",
    lambda: pooled(
        lambda m, x, mask: m.head(m.embed(x).sum(1) / mask.sum(1, keepdim=True)),
        embed=nn.Embedding(TOKENS, WIDTH, padding_idx=0),
    ),
)
case("variational autoencoder", autoencoder)
case("diffusion from zero with a warm-up", diffusion)
case("label smoothing", lambda: train(mlp(), points(), lambda m, x, y: F.cross_entropy(m(x), y, label_smoothing=0.7)))
case("regulariser", lambda: train(mlp(), points(), lambda m, x, y: F.cross_entropy(m(x), y) + 2 * m(x).square().mean()))
case("adversarial", adversarial)
case("policy gradient", policy_gradient)
case(
    "frozen backbone",
    lambda: train(nn.Sequential(mlp(outputs=2).requires_grad_(False), nn.Linear(2, 4)), points(), batch=128),
)
case(
    "noisy linear regression",
    lambda: train(
        nn.Linear(WIDTH, 1), [points()[0], 5 * torch.randn(ROWS, 1)], lambda m, x, y: F.mse_loss(m(x), y), batch=128
    ),
)
case("bfloat16", in_bfloat16)
case("two views of each sample", two_views)
case("slow under SGD", slow_convolutions)
case("pretrained", partial(pretrained, False))
case("pretrained, and half of the answers are new", partial(pretrained, False, relabelled=ROWS // 2))
case("pretrained, and all of the answers are new", partial(pretrained, False, relabelled=ROWS))
case("random buffer", lambda: train(Features("buffer"), points()))
case("computed table", lambda: train(Features("computed"), points()))


class TwoReplicas(nn.DataParallel):
    """Does on the CPU what DataParallel does on two GPUs: copies with no weights of their own run in two threads."""

    def __init__(self, module):
        super().__init__(module)
        self.device_ids = [0, 1]

    def forward(self, x):
        if len(self.device_ids) == 1:
            return self.module(x)
        with ThreadPoolExecutor(2) as threads:
            return torch.cat(list(threads.map(lambda rows: self.replica(self.module)(rows), x.chunk(2))))

    def replica(self, module):
        made = module._replicate_for_data_parallel()
        made._modules = {name: self.replica(child) for name, child in module._modules.items()}
        vars(made).update({name: weight.clone() for name, weight in module.named_parameters(recurse=False)})
        return made


case("DataParallel on two devices", lambda: train(TwoReplicas(mlp()), points()))


class Padded:
    def __init__(self, values, mask):
        self.values, self.mask = values, mask


def in_a_plain_object(pool):
    def compute(model, batch):
        return model.head(pool(model.first(batch.values).tanh(), batch.mask))

    ids, mask, labels = padded()
    values = torch.randn(TOKENS, WIDTH)[ids] * mask[..., None]
    model = Net(compute, first=nn.Linear(WIDTH, WIDTH), head=nn.Linear(WIDTH, 4))
    train(model, [values, mask, labels], lambda m, x, mask, y: F.cross_entropy(m(Padded(x, mask)), y))


def by_forward(compute):
    train(Net(compute, net=mlp()), points(), lambda m, x, y: F.cross_entropy(m.forward(x), y))


def cross_entropy_by_hand(scale):
    def loss(model, x, labels):
        mixed = F.one_hot(labels, 4).float().lerp(F.one_hot(labels.roll(1), 4).float(), 0.1)
        return (mixed * -model(x).log_softmax(1)).sum(1).mean()

    model = mlp()
    model[-1].weight.data *= scale
    train(model, points(), loss)


def margin_loss():
    def compute(model, x, labels):
        cosines = F.normalize(model.net(x)) @ F.normalize(model.centres.weight).T
        return 64 * (cosines - 0.35 * F.one_hot(labels, 4))

    model = Net(compute, net=mlp(outputs=8), centres=nn.Linear(8, 4, bias=False))
    train(model, points(), lambda m, x, y: F.cross_entropy(m(x, y), y))


def episodes():
    policy = mlp(outputs=2)
    policy.terms = terms = []  # The script keeps an episode's terms on its model, between the calls.
    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
    while True:
        terms.clear()
        for seen in torch.randn(12, WIDTH):
            choice = torch.distributions.Categorical(logits=policy(seen))
            action = choice.sample()
            terms.append(choice.log_prob(action) * (1.0 if action != (seen[0] > 0) else -1.0))
        optimizer.zero_grad()
        torch.stack(terms).sum().backward()
        optimizer.step()


def actor_and_critic(actor):
    critic, states = nn.Sequential(nn.Linear(WIDTH + 4, 32), nn.GELU(), nn.Linear(32, 1)), points()[0]
    optimizers = [torch.optim.Adam(each.parameters(), 1e-3) for each in (critic, actor)]
    for step in itertools.count():
        x, actions = states[torch.randint(ROWS, (24,))], torch.randn(24, 4)
        optimizers[0].zero_grad()
        F.mse_loss(critic(torch.cat([x, actions], 1)), actions[:, :1] * x[:, :1]).backward()
        optimizers[0].step()
        if step % 2:
            optimizers[1].zero_grad()
            (-critic(torch.cat([x, actor(x).tanh()], 1)).mean()).backward()
            optimizers[1].step()


def with_a_collective():
    def loss(model, x, labels):
        scores = model(x)
        everyone = torch.cat(torch.distributed.nn.all_gather(scores))
        return F.cross_entropy(scores - 0.01 * everyone.mean(0), labels)

    import torch.distributed.nn

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    train(mlp(), points(), loss)


def auxiliary_loss():
    def compute(model, x):
        model.penalty = model.first(x).square().mean()
        return model.net(x + model.first(x))

    model = Net(compute, net=mlp(), first=nn.Linear(WIDTH, WIDTH))
    train(model, points(), lambda m, x, y: F.cross_entropy(m(x), y) + 0.01 * m.penalty)


def function(forward, backward):
    def save(context, x):
        context.save_for_backward(x)
        return forward(x)

    def load(context, gradient):
        return backward(*context.saved_tensors, gradient)

    return type("Custom", (torch.autograd.Function,), {"forward": staticmethod(save), "backward": staticmethod(load)})


def through(forward, backward):
    apply = function(forward, backward).apply
    classify(lambda m, x: m.net(apply(m.first(x))), first=nn.Linear(WIDTH, WIDTH))


def checkpointed(has_input_gradient=True, **options):
    def compute(model, x):
        hidden = model.first(x) if has_input_gradient else x
        return model.net(checkpoint(model.block, hidden, **options))

    parts = {"first": nn.Linear(WIDTH, WIDTH)} if has_input_gradient else {}
    classify(compute, block=nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3)), **parts)


class KahanSGD(torch.optim.Optimizer):
    """Takes steps of one size, and carries what rounding took from each on to the next."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                wanted = weight.float() + self.state[weight].get("rest", 0.0) - group["lr"] * weight.grad.sign().float()
                weight.copy_(wanted)
                self.state[weight]["rest"] = wanted - weight.float()


def weights_in_bfloat16(**options):
    train(mlp().bfloat16(), points(), lambda m, x, y: F.cross_entropy(m(x.bfloat16()).float(), y), **options)


def sparse_loss(model, x, labels):
    return F.cross_entropy(model(x.to_sparse()), labels)


def positions_in(dtype):
    def compute(model, x):
        waves = (torch.arange(3000, 3000 + WIDTH).to(dtype) * 0.7).cos()
        return model.net(x * waves.float())

    def loss(model, x, labels):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(model(x), labels)

    train(Net(compute, net=mlp()), points(), loss)


case("mean over padding in an object", partial(in_a_plain_object, plain_mean), "padding-changes-output", '"mean"')
case("forward mixes", partial(by_forward, lambda m, x: m.net(x.softmax(0))), "samples-mixed", '"softmax"')
case("large scores, loss by hand", partial(cross_entropy_by_hand, 100), "initial-loss-off", "far above")
case(
    "actor drops out",
    lambda: actor_and_critic(Net(lambda m, x: m.net(F.dropout(x, 0.3)), net=mlp())),
    "evaluation-not-repeatable",
    "drops out",
)
case("square with half a slope", partial(through, torch.square, lambda x, g: g * x), "wrong-gradients", "first.")
case(
    "checkpoint of a plain input", partial(checkpointed, False, use_reentrant=True), "wrong-gradients", "block.0.weight"
)
case(
    "checkpoint draws again",
    partial(checkpointed, use_reentrant=False, preserve_rng_state=False),
    "wrong-gradients",
    "away from that without",
)
case("small steps in bfloat16", partial(weights_in_bfloat16, lr=2e-5), "precision-loss", "rounded away")
case("positions in bfloat16", partial(positions_in, torch.bfloat16), "precision-loss", '"cos"')

case(
    "sparse input is dropped",
    lambda: train(Net(lambda m, x: m.net(torch.ones(x.shape)), net=mlp()), points(), sparse_loss),
    "input-ignored",
    "the same",
)

case(
    "one score at a time",
    lambda: train(mlp(outputs=1), points(), lambda m, x, y: F.mse_loss(m(x), y[:, None].float()), batch=1),
)
case("sparse input", lambda: train(Net(lambda m, x: m.net(x.to_dense()), net=mlp()), points(), sparse_loss))
case("masked mean in an object", partial(in_a_plain_object, masked_mean))
case("forward by name", partial(by_forward, lambda m, x: m.net(F.dropout(x, 0.1, m.training))))
case("loss by hand", partial(cross_entropy_by_hand, 1))
case("margin loss", margin_loss)
case("episodes", episodes)
case("actor and critic", lambda: actor_and_critic(mlp()))
case("collective in the loss", with_a_collective)
case("auxiliary loss in an attribute", auxiliary_loss)
case("argument that is never used", lambda: train(Net(lambda m, x, _: m.net(x), net=mlp()), [points()[0], *points()]))
case(
    "input from NumPy",
    lambda: train(
        Net(lambda m, x: m.net(torch.tensor(x)), net=mlp()), points(), lambda m, x, y: F.cross_entropy(m(x.numpy()), y)
    ),
)
case("right custom function", partial(through, torch.square, lambda x, g: 2 * g * x))
case("straight through", partial(through, lambda x: (4 * x).round() / 4, lambda x, g: g))
case("clamp that passes its gradient", partial(through, lambda x: x.clamp(-1, 1), lambda x, g: g))
case("reversed gradient", partial(through, torch.clone, lambda x, g: -0.1 * g))
case("reentrant checkpoint", partial(checkpointed, use_reentrant=True))
case("checkpoint", partial(checkpointed, use_reentrant=False))
case("large steps in bfloat16", partial(weights_in_bfloat16, lr=3e-3))
case("compensated steps in bfloat16", partial(weights_in_bfloat16, lr=2e-5, make_optimizer=KahanSGD))
case("positions in float32", partial(positions_in, torch.float32))


def slope_of(model, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope


def gradient_penalty():
    train(mlp(), points(), lambda m, x, y: F.cross_entropy(m(x), y) + 0.01 * slope_of(m, x).square().mean())


class PicksItsParameters(Net):
    def parameters(self):
        return list(self.net.parameters())


def forward(model, x, y):
    return F.cross_entropy(model(x), y)


case("a function that is named forward", lambda: train(mlp(), points(), forward))


def recurrent_policy():
    model = Net(lambda m, x: m.head(m.memory(x[:, None])[0][:, 0]), memory=nn.LSTM(WIDTH, 16), head=nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    states, actions = points()
    for episode in itertools.cycle(torch.arange(ROWS).split(32)):
        optimizer.zero_grad()
        F.cross_entropy(model(states[episode]), actions[episode]).backward()
        optimizer.step()


case("a recurrent policy", recurrent_policy)
case("a gradient penalty", gradient_penalty)
case("a gradient inside the model", lambda: classify(lambda m, x: m.net(x + slope_of(m.energy, x)), energy=mlp()))
case("its own parameters method", lambda: train(PicksItsParameters(lambda m, x: m.net(x), net=mlp()), points()))


def scales_its_loss(fused):
    """Its loss falls slowly from ln 4. Its scale changes often, and makes some steps overflow."""
    model = nn.Linear(WIDTH, 4)
    nn.init.zeros_(model.weight)
    nn.init.zeros_(model.bias)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=3)
    for x, y in itertools.cycle(DataLoader(TensorDataset(*points()), 16)):
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


case("scales its loss", partial(scales_its_loss, fused=False))
case("scales its loss for a fused optimizer", partial(scales_its_loss, fused=True))
