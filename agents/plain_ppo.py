"""PPO in one file, in the style of CleanRL, on Gymnasium's vector env. It needs only torch."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import qba_gym
from qba_gym.baselines import QBA

ENVS, ROLLOUT, UPDATES, EPOCHS, MINIBATCH = 32, 128, 50, 4, 512
DISCOUNT, GAE_LAMBDA, CLIP, LEARNING_RATE = 0.8, 0.8, 0.2, 2e-3


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


torch.manual_seed(0)
torch.set_num_threads(1)
envs = gym.make_vec("QBATuneK-v0", ENVS, autoreset_mode="SameStep")
[inputs] = envs.single_observation_space.shape
actor, critic = network(inputs, envs.single_action_space.n), network(inputs, 1)
parameters = [*actor.parameters(), *critic.parameters()]
optimizer = torch.optim.Adam(parameters, LEARNING_RATE)
observation = torch.as_tensor(envs.reset(seed=0)[0])

for update in range(UPDATES):
    optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - update / UPDATES)
    steps = []
    with torch.no_grad():
        for _ in range(ROLLOUT):
            policy = torch.distributions.Categorical(logits=actor(observation))
            action = policy.sample()
            following, reward, ended, _, _ = envs.step(action.numpy())
            outcome = torch.as_tensor(np.array([reward, ~ended], np.float32))
            steps.append((observation, action, policy.log_prob(action), *outcome))
            observation = torch.as_tensor(following)
        observations, actions, log_probs, rewards, goes_on = map(torch.stack, zip(*steps, strict=True))
        values = critic(torch.cat([observations, observation[None]]))[..., 0]
        advantages = torch.zeros(ROLLOUT + 1, ENVS)
        for t in reversed(range(ROLLOUT)):
            ahead = values[t + 1] + GAE_LAMBDA * advantages[t + 1]
            advantages[t] = rewards[t] + DISCOUNT * goes_on[t] * ahead - values[t]
    rollout = (observations, actions, log_probs, advantages[:-1], (advantages + values)[:-1])

    for _ in range(EPOCHS):
        for rows in torch.randperm(ROLLOUT * ENVS).split(MINIBATCH):
            seen, taken, old_log_prob, advantage, target = (part.flatten(0, 1)[rows] for part in rollout)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            ratio = (torch.distributions.Categorical(logits=actor(seen)).log_prob(taken) - old_log_prob).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
            loss = 0.5 * (critic(seen)[:, 0] - target).square().mean() - gain
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 0.5)
            optimizer.step()

agent = qba_gym.Agent(
    lambda seen: actor(torch.as_tensor(seen)).argmax(-1).numpy(), "QBATuneK-v0", batched=True
)
summary = qba_gym.compare(qba_gym.evaluate({"qba": QBA(), "ppo": agent}), against="qba")
print(summary.query("metric in ['cost', 'mean_wait', 'long_p99_wait', 'max_wait']"))
