"""stable-baselines3 on CartPole, logged through its own logger."""

from typing import Any

import mlflow

from benchmarks.verdicts.cases import case


@case("ppo-healthy")
@case("ppo-reward-flipped", "reward-collapse", sign=-1)
@case("ppo-rate-too-high", "policy-collapse", "reward-collapse", rate=0.3)
def ppo(seed: int, sign: int = 1, rate: float = 3e-4) -> None:
    import gymnasium
    from stable_baselines3 import PPO
    from stable_baselines3.common.logger import KVWriter, Logger
    from stable_baselines3.common.monitor import Monitor

    class ToMlflow(KVWriter):
        def write(self, values: dict[str, Any], excluded: dict[str, Any], step: int = 0) -> None:
            mlflow.log_metrics({name: float(value) for name, value in values.items() if "time" not in name}, step)

    world = gymnasium.wrappers.TransformReward(Monitor(gymnasium.make("CartPole-v1")), lambda reward: sign * reward)
    model = PPO("MlpPolicy", world, learning_rate=rate, n_steps=512, n_epochs=5, seed=seed, device="cpu")
    model.set_logger(Logger(None, [ToMlflow()]))
    model.learn(10_000)
