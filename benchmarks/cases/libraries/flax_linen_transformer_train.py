"""One AdamW training step of a causal Flax linen transformer with dropout, n blocks deep."""

import flax.linen as nn
import jax
import optax

SIZE = 12
SAME_RESULTS = False

VOCAB, WIDTH, BATCH, LENGTH = 64, 32, 4, 16


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        attention = nn.MultiHeadDotProductAttention(
            num_heads=4, dropout_rate=0.1, deterministic=False, use_bias=False
        )
        x = x + attention(nn.LayerNorm()(x), mask=mask)
        h = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))
        h = nn.Dropout(0.1, deterministic=False)(nn.Dense(WIDTH)(h))
        return x + h, None


class Transformer(nn.Module):
    depth: int
    scanned: bool

    @nn.compact
    def __call__(self, tokens):
        mask = nn.make_causal_mask(tokens)
        x = nn.Embed(VOCAB, WIDTH)(tokens)
        x = x + self.param("position", nn.initializers.normal(0.02), (LENGTH, WIDTH))
        if self.scanned:
            stack = nn.scan(
                Block,
                variable_axes={"params": 0},
                split_rngs={"params": True, "dropout": True},
                in_axes=nn.broadcast,
                length=self.depth,
            )
            x, _ = stack(name="layers")(x, mask)
        else:
            for i in range(self.depth):
                x, _ = Block(name=f"layer_{i}")(x, mask)
        return nn.Dense(VOCAB)(nn.LayerNorm()(x))


def _build(n, scanned):
    model = Transformer(n, scanned)
    tokens = jax.random.randint(jax.random.key(0), (BATCH, LENGTH + 1), 0, VOCAB)
    rngs = {"params": jax.random.key(1), "dropout": jax.random.key(2)}
    params = model.init(rngs, tokens[:, :-1])["params"]
    # A large eps keeps the first Adam step from amplifying rounding in tiny gradients.
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, eps=1e-4))

    def train_step(params, opt_state, tokens, key):
        def loss_fn(params):
            logits = model.apply({"params": params}, tokens[:, :-1], rngs={"dropout": key})
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        loss, grads = jax.value_and_grad(loss_fn)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return loss, optax.apply_updates(params, updates), opt_state

    return train_step, (params, optimizer.init(params), tokens, jax.random.key(3))


def program(n: int):
    return _build(n, scanned=False)


def by_hand(n: int):
    return _build(n, scanned=True)
