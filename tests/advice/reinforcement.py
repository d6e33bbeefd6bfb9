"""A small PPO that takes the arguments of stable-baselines3's and logs under its names, and a task for it."""

import torch
from torch import nn
from torch.distributions import Categorical

COPIES = 64
EPISODE = 4
ROLLOUTS = 40
EPOCHS = 4
CLIP = 0.2


class Corridor:
    """Many copies of a corridor. Each action is a step to the left or to the right, and the goal is at 0."""

    def reset(self):
        self.position = torch.randn(COPIES) * 3
        return self.position[:, None]

    def step(self, action):
        self.position = self.position + 2 * action - 1
        return self.position[:, None], -self.position.abs()


@torch.no_grad()
def play(policy, env):
    """Return the observations, the actions and the rewards of one episode in each copy."""
    observation = env.reset()
    steps = []
    for _ in range(EPISODE):
        action = Categorical(logits=policy(observation)).sample()
        following, reward = env.step(action)
        steps.append((observation, action, reward))
        observation = following
    return map(torch.stack, zip(*steps, strict=True))


class PPO:
    def __init__(self, policy, env, learning_rate, target_kl=None):
        self.env = env
        self.target_kl = target_kl
        self.policy = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
        self.optimizer = torch.optim.Adam(self.policy.parameters(), learning_rate)

    def learn(self, log):
        for rollout in range(ROLLOUTS):
            observations, actions, rewards = play(self.policy, self.env)
            metrics = self.update(observations, actions, rewards)
            log(rollout * COPIES * EPISODE, {**metrics, "rollout/ep_rew_mean": rewards.sum(0).mean()})

    def update(self, observations, actions, rewards):
        advantages = (rewards - rewards.mean()) / rewards.std()
        before = Categorical(logits=self.policy(observations)).log_prob(actions).detach()
        for _ in range(EPOCHS):
            distribution = Categorical(logits=self.policy(observations))
            log_ratio = distribution.log_prob(actions) - before
            ratio = log_ratio.exp()
            kl = (ratio - 1 - log_ratio).mean().item()
            if self.target_kl and kl > 1.5 * self.target_kl:
                break
            loss = -torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return {
            "train/approx_kl": kl,
            "train/entropy_loss": -distribution.entropy().mean().item(),
            "train/policy_gradient_loss": loss.item(),
        }
