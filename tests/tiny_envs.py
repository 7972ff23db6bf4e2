"""Environments small enough to work out by hand."""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_numbers = itertools.count()


def register(entry_point, limit=None, **kwargs):
    env_id = f"Tiny{next(_numbers)}-v0"
    gym.register(env_id, entry_point, max_episode_steps=limit, kwargs=kwargs)
    return env_id


class Scripted(gym.Env):
    """Shows 0, 1, 2, ... in its first episode and 10, 11, ... in its second, always in the same array."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(3)

    def __init__(self, rewards=(1, 1, 1), terminated=True, truncated=False, later_reward=None):
        self.rewards, self.ending, self.later_reward = rewards, (terminated, truncated), later_reward
        self.episode, self.obs = -1, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        self.obs[0] = 10 * self.episode
        return self.obs, {}

    def step(self, action):
        reward = self.later_reward if self.episode and self.later_reward else self.rewards[self.time]
        self.time += 1
        self.obs += 1
        return self.obs, reward, *(self.ending if self.time == len(self.rewards) else (False, False)), {}


class Chain(gym.Env):
    """Two states in a row. Action a pays a, in both. After the second, it terminates or starts round again."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def __init__(self, terminates=True):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state = 1 - self.state
        return self.state, float(action), self.terminates and self.state == 0, False, {}


class Gamble(gym.Env):
    """A step that leads to a choice: action 0 pays 1 for sure, and action 1 pays −2 (one time in four) or 4."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.choosing = False
        return 0, {}

    def step(self, action):
        if not self.choosing:
            self.choosing = True
            return 1, 0.0, False, False, {}
        return 1, (-2.0 if self.np_random.random() < 0.25 else 4.0) if action else 1.0, True, False, {}


class Shaped(gym.Env):
    """Shows random members of any space, and insists on actions from its own."""

    def __init__(self, observations, actions=None):
        self.observation_space, self.action_space = observations, actions or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), float(action), False, False, {}


class Quiz(gym.Env):
    """Five questions. Each shows its answer, 0 or 1, through `show`; giving it pays 1, through `pay`."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, show=None, pay=float, info=lambda answer: {}, pick=None):
        self.observation_space, self.show = space or spaces.Discrete(2), show or (lambda answer, rng: answer)
        self.pay, self.info, self.pick = pay, info, pick

    def ask(self):
        self.answer = self.pick() if self.pick else int(self.np_random.integers(2))
        return self.show(self.answer, self.np_random)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.asked = 0
        return self.ask(), self.info(self.answer)

    def step(self, action):
        reward, self.asked = self.pay(action == self.answer), self.asked + 1
        return self.ask(), reward, self.asked >= 5, False, self.info(self.answer)


class Lottery(gym.Env):
    """One choice: action 0 pays `sure`, and action 1 pays `prize`, or with this chance `fine`."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, sure, prize, fine=0, chance=0):
        self.sure, self.outcomes, self.chance = sure, (prize, fine), chance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.outcomes[self.np_random.random() < self.chance] if action else self.sure, True, False, {}


class Purchase(gym.Env):
    """Buy one of two machines, and run it for four steps. Machine 0 costs 130; machine 1 costs 100, and 30 a step."""

    observation_space, action_space = spaces.Discrete(9), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.machine = self.machine if self.time else action
        cost = (0, 30)[self.machine] if self.time else (130, 100)[self.machine]
        self.time += 1
        return 4 * self.machine + min(self.time, 4), -cost, self.time == 5, False, {}


class Seats(gym.Env):
    """Take each of three seats once; seat i pays i when it is taken first. info["action_mask"] marks the free ones."""

    observation_space, action_space = spaces.MultiBinary(3), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.taken = np.zeros(3, np.int8)
        return self.taken.copy(), {"action_mask": 1 - self.taken}

    def step(self, action):
        assert not self.taken[action], "that seat is taken"
        reward, self.taken[action] = -1 if self.taken.any() else action, 1
        return self.taken.copy(), reward, self.taken.all(), False, {"action_mask": 1 - self.taken}


gym.register("Lottery-v0", Lottery)
gym.register("Seats-v0", Seats)
gym.register("Chain-v0", Chain)
gym.register("SafeOrRisky-v0", Gamble)
