"""Train a deep Flax model with Optax through `reroll.pack`, beside the same training with `jax.jit`.

python examples/train_packed.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import reroll


class Block(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(x)))
        return x + 0.1 * nn.Dense(self.width)(hidden)


class Network(nn.Module):
    depth: int
    width: int = 32

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(self.width)(x)
        for _ in range(self.depth):
            x = Block(self.width)(x)
        return nn.Dense(1)(x)


def train(step, state, batch, steps):
    losses = []
    for _ in range(steps):
        state, loss = step(state, batch)
        losses.append(float(loss))
    return losses


def compare(depth, steps):
    """The losses with `jax.jit` on the tree, and with `reroll.jit` on the packed tree."""
    model, optimizer = Network(depth), optax.adam(1e-4)
    inputs = jax.random.normal(jax.random.key(0), (64, 8))
    batch = inputs, jnp.sin(inputs).sum(axis=1, keepdims=True)
    params = model.init(jax.random.key(1), inputs)
    state = params, optimizer.init(params)

    def loss_of(params, inputs, targets):
        return jnp.mean((model.apply(params, inputs) - targets) ** 2)

    # The step knows nothing of packing: it sees the tree, and returns one like it.
    def step(state, batch):
        params, moments = state
        loss, gradient = jax.value_and_grad(loss_of)(params, *batch)
        updates, moments = optimizer.update(gradient, moments)
        return (optax.apply_updates(params, updates), moments), loss

    plain = train(jax.jit(step), state, batch, steps)
    packed = train(reroll.jit(step, donate_argnums=0), reroll.pack(state), batch, steps)
    return plain, packed


if __name__ == "__main__":
    plain, packed = compare(depth=48, steps=10)
    print("step   jax.jit    packed")
    for number, losses in enumerate(zip(plain, packed)):
        print(f"{number:4}  {losses[0]:8.5f}  {losses[1]:8.5f}")
    np.testing.assert_allclose(packed, plain, rtol=1e-4)
