"""value_and_grad of a layered 4-qubit circuit energy.

Complex state, layers times qubits nest whose tensor axis changes per qubit.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 6  # circuit layers


QUBITS = 4
BITS = np.indices((2,) * QUBITS)
ENTANGLER = ((-1.0) ** (BITS[:-1] * BITS[1:]).sum(axis=0)).astype(np.complex64)
LEVELS = BITS.sum(axis=0).astype(np.float32)


def _layer(psi, angles):
    for q in range(QUBITS):
        c, s = jnp.cos(angles[q, 0] / 2), jnp.sin(angles[q, 0] / 2)
        phase = jnp.exp(1j * angles[q, 1])
        gate = jnp.array([[c, -s], [phase * s, phase * c]])
        psi = jnp.moveaxis(jnp.tensordot(gate, psi, axes=(1, q)), 0, q)
    return psi * ENTANGLER


def _ground_state():
    return jnp.zeros((2,) * QUBITS, jnp.complex64).at[(0,) * QUBITS].set(1)


def program(n: int):
    def energy(angles):
        psi = _ground_state()
        for layer in range(n):
            psi = _layer(psi, angles[layer])
        return jnp.sum(LEVELS * (psi * psi.conj()).real)

    angles = np.random.default_rng(11).uniform(-1, 1, (n, QUBITS, 2)).astype(np.float32)
    return jax.value_and_grad(energy), (angles,)


def by_hand(n: int):
    def energy(angles):
        psi, _ = jax.lax.scan(lambda psi, a: (_layer(psi, a), None), _ground_state(), angles)
        return jnp.sum(LEVELS * (psi * psi.conj()).real)

    return jax.value_and_grad(energy), program(n)[1]
