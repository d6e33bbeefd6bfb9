"""Classifiers of scikit-learn's digits, in Keras, JAX and plain PyTorch."""

import mlflow
import numpy as np
from sklearn.datasets import load_digits

from benchmarks.verdicts.cases import case


def digits(seed: int) -> tuple[np.ndarray, np.ndarray]:
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(labels))
    return (images[order] / 16).astype(np.float32), labels[order]


@case("keras-healthy")
@case("keras-shuffled-labels", "not-learning", fault="shuffled")
@case("keras-logits", "not-learning", says="from_logits", fault="logits", rate=1e-2)
@case("keras-sorted-split", "split-mismatch", fault="sorted")
@case("keras-misaligned-validation", "split-mismatch", fault="misaligned")
@case("keras-early-stopping", fault="small", rate=3e-2, epochs=80)
@case("keras-adam-at-1", "lr-too-high", rate=1.0)
def with_keras(seed: int, fault: str = "", rate: float = 1e-3, epochs: int = 12) -> None:
    import keras

    x, y = digits(seed)
    if fault == "sorted":
        x, y = x[y.argsort(kind="stable")], np.sort(y)
    elif fault == "small":
        x, y = x[:200], y[:200]
    elif fault in ("shuffled", "misaligned"):
        first = int(len(y) * 0.8) * (fault == "misaligned")
        y[first:] = np.roll(y[first:], 1)
    mlflow.keras.autolog(log_models=False, log_datasets=False, silent=True)
    keras.utils.set_random_seed(seed)
    last = keras.layers.Dense(10, None if fault == "logits" else "softmax")
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.2), last])
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    stop = [keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True)] * (fault == "small")
    model.fit(x, y, validation_split=0.2, epochs=epochs, batch_size=64, verbose=0, callbacks=stop)


@case("jax-healthy")
@case("jax-wrong-sign", "divergence", says="sign", sign=-1)
def with_jax(seed: int, sign: int = 1) -> None:
    import jax
    import optax

    (x, y), random = digits(seed), np.random.default_rng(seed)
    weights = [random.normal(0, 0.1, shape).astype(np.float32) for shape in ((64, 64), (64, 10))]
    optimizer = optax.adam(3e-3)

    def loss_of(weights: list, x: np.ndarray, y: np.ndarray) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(jax.nn.relu(x @ weights[0]) @ weights[1], y).mean()

    @jax.jit
    def update(weights: list, state: tuple, x: np.ndarray, y: np.ndarray) -> tuple:
        loss, gradients = jax.value_and_grad(loss_of)(weights, x, y)
        updates, state = optimizer.update(gradients, state)
        return jax.tree.map(lambda weight, change: weight + sign * change, weights, updates), state, loss

    mlflow.log_param("lr", 3e-3)
    state = optimizer.init(weights)
    for step in range(300):
        rows = random.integers(len(y), size=64)
        weights, state, loss = update(weights, state, x[rows], y[rows])
        if step % 5 == 0:
            mlflow.log_metric("train_loss", float(loss), step)


@case("torch-healthy")
@case("torch-beside-reference", reference={})
@case("torch-trial-at-1.3", "lr-too-high", rate=1.3)
@case("torch-shuffled-labels", "not-learning", shuffled=True)
@case("torch-weight-decay", "worse-than-reference", says="weight_decay", decay=0.06, reference={})
def with_torch(seed: int, rate: float = 3e-3, decay: float = 0, shuffled: bool = False) -> None:
    import torch
    from torch import nn

    torch.manual_seed(seed)
    x, y = map(torch.tensor, digits(seed))
    y = y.roll(int(shuffled))
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), rate, weight_decay=decay)
    mlflow.log_params({"lr": rate, "weight_decay": decay})
    for epoch in range(15):
        losses = []
        for rows in torch.randperm(1400).split(64):
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        with torch.no_grad():
            logits = model(x[1400:])
            scores = {"val_loss": nn.functional.cross_entropy(logits, y[1400:]).item()}
            scores["val_accuracy"] = (logits.argmax(1) == y[1400:]).float().mean().item()
        mlflow.log_metrics({"train_loss": float(np.mean(losses)), **scores}, epoch)
