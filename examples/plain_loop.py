"""A PyTorch loop with no MLflow and one silent bug: it never calls `zero_grad`."""

import torch

from mlflow_doctor import Doctor

torch.manual_seed(0)
inputs = torch.randn(4096, 16)
labels = (inputs @ torch.randn(16, 4)).argmax(1)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)

with Doctor(probe=True) as doctor:
    for step, picks in enumerate(torch.randperm(4096).split(64)):
        with doctor.step(step):
            loss = torch.nn.functional.cross_entropy(model(inputs[picks]), labels[picks])
            loss.backward()
            optimizer.step()
        doctor.log(step, loss=loss)

print(doctor.summary())
