"""Random Python programs around a loop: with effects, aliases, early exits and exceptions."""

import random
import textwrap

PRELUDE = """
import collections, dataclasses, functools, itertools, math, types, warnings
import jax, jax.numpy as jnp, numpy as np

LOG, RATES, TABLE = [], [0.5, 0.25, 2, 1.5] * 10, np.linspace(0, 1, 120, dtype=np.float32).reshape(40, 3)
KNOWN, ACTS = [jnp.full(3, k / 7) for k in range(40)], (jnp.sin, jnp.tanh, lambda z: z / 2)
LAYERS = [{"w": k / 9, "b": np.float32(k)} for k in range(40)]
Pair = collections.namedtuple("Pair", "first second")

@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Point:
    at: jax.Array
    by: float

class Box:
    count = 0
    def __init__(self, gain):
        self.gain = gain
    def scale(self, z):
        return self.gain * z
    def __mul__(self, z):
        return z * self.gain
    @property
    def double(self):
        return 2 * self.gain
    @property
    def noisy(self):
        self.count += 1
        return 1 / self.count

BOX = Box(0.5)

def mix(a, b=0.25, *more, by=1):
    for each in more:
        a = a + each
    return jnp.sin(a) * by + b

def kind(z, by):
    return z + by if isinstance(by, int) else z - by

@dataclasses.dataclass
class Body:
    at: jax.Array
    clock: float = 0.0
    def step(self, by):
        self.at = jnp.sin(self.at) + by
        self.clock += 0.5
        return self.at

def advanced(state, by):
    for name in ("u", "v"):
        state[name] = jnp.cos(state[name]) * by
    return state

@jax.named_scope("scoped")
def scoped(z):
    return z / 3

def logged(z):
    LOG.append(len(LOG))
    return z

def first_above(z, limit):
    for k in range(9):
        z = z * 0.9
        if k > limit:
            return z
    return -z

@jax.jit
def compiled(z, by):
    return jnp.cos(z) * by

slope = jax.grad(lambda z, by: jnp.sum(jnp.sin(z * by)))
saved = jax.checkpoint(lambda z, by: jnp.tanh(z) + by)
"""

NUMBERS = """i|i|t|c|0.5|2|i * 0.1|(t + i)|i % 3|-i // 4|3**i % 7|math.sin(t)|RATES[i]|RATES[-i]
|len(path) / 9|max(t, 1)|float(TABLE[i, 1])|TABLE[i, 0]|np.exp(-0.1 * i)|BOX.double|LAYERS[i]['w']|(i > 3)
|s['t']|body.clock|holder[0]['t']|len(window)|s.get('new', 2)|len(s)
|numbers[-1]|sum(k for k in range(i))|2 ** (1 - i)|d['n']|p.second|point.by"""
ARRAYS = """x|x|y|y|xs[i]|xs[-i - 1]|xs[i % 3]|xs[0]|xs.T[:, i]|xs[i:i + 2].sum(0)|KNOWN[i]|path[-1]
|s['u']|alias['v']|body.at|window[0]|ring[-1]|two[i % 2]|slots[i]|slots[i - 1]|holder[i % 2]['u']
|sum(ring)|sum(path[-2:])|path[i // 20:][-1]|path[-2]|path[0]
|d['a']|p.first|point.at|grid[i % 4]|grid[:, i % 3][:3]|jnp.asarray(TABLE[i])|same[-1]"""
OPERATIONS = """{a} * {n}|{n} - {a}|{a} + {a}|jnp.sin({a})|{a} / (2 + abs({n}))|mix({a}, {n})
|mix({a}, 1, {a}, by={n})|kind({a}, {n})|compiled({a}, {n})|slope({a}, {n})|saved({a}, {n})|BOX.scale({a})
|Box({n}) * {a}|ACTS[i % 3]({a})|jnp.where({b}, {a}, {n})|jnp.array([{n}, {a}[0], 1])
|jnp.full(3, {n}) + {a}|{a} ** (i % 2 + 1)|jnp.abs({a}) ** 1.5|({a} if {b} else {a})
|{a}.at[i % 3].set({n})|{a}.at[i % 3].add({a}[1])|jnp.roll({a}, i % 2)|first_above({a}, i % 11)
|jax.vmap(lambda z: z * {n})({a})|jax.tree.map(lambda z, w: z + w, d, d)['a']|jnp.maximum({a}, {n})
|sum({a} * k for k in range(i % 5)) + y|jnp.stack([{a} + k for k in range(4)]).mean(0)
|scoped({a})|sum((z * 0.5 for z in xs[:5]), {a})|sum(v for k, v in s.items() if k in 'uv')
|jnp.float32({n}) * {a}|jax.random.uniform(jax.random.fold_in(key, i), (3,))
|jax.lax.cond(x[0] > 0, lambda: {a}, lambda: -{a})"""
TESTS = """i == 0|i % 2|i % 5 == 3|i == 7|t > 2|c < i|not path[2:]|len(path) > 6|i in (2, 9)|0 < i < 4
|last is None"""
STATEMENTS = """x = jnp.tanh({a})|x = jnp.tanh({a})|y = jnp.sin({a})|x, y = y, jnp.cos({a})
|x += jnp.sin({a})|y = x|t += 0.25|t = math.cos({n})|c = (c * 3 + i) % 11|last = {a}|last = {n}|last = d
|total += jnp.sum({a})|path.append(jnp.sin({a}))|path.append(x)|same.append(y)|out.append({a})
|out.append({a})|rows.append(({n}, {a}))|rows.append(d)|back.insert(0, x)|numbers.append({n} % 5)
|rows += [x, i]|d = {{'a': jnp.sin({a}), 'n': {n} % 3}}|d = {{**d, 'a': x}}
|p = Pair(jnp.sin({a}), {n} % 2)|p = p._replace(first=y)|point = Point(jnp.cos({a}), i)
|key, _ = jax.random.split(key)|point = jax.tree.map(lambda z: z / 2, point)|grid = grid.at[i % 4].set(x)
|grid = grid.at[i % 4, i % 3].add({n})|rows.append([x * k for k in range(5)])
|e = {{}}; e['k'] = x; last = e|x = (lambda z: z * 0.5 + y)(x)|del last; last = 1"""
WRITES = """s['u'] = jnp.sin({a})|s['u'], s['v'] = s['v'], jnp.cos({a})|alias['t'] += 0.25|s['t'] = {n} % 3
|s['new'] = i|s.setdefault('once', x)|s.update(v=jnp.tanh({a}), other=last)|alias = advanced(alias, 0.5)
|x = body.step({n} % 2)|body.at = jnp.sin({a})|body.extra = d|body.clock += 1|last = s|last = body|last = two
|rows.append(s)|rows.append(dict(s))|rows.append(list(ring))|s['d'] = d|s['rows'] = rows|holder[0]['u'] = y
|two[0], two[1] = two[1], jnp.sin({a})|two[1] = x|window.append(x); window.pop(0)|ring.append(jnp.sin({a}))
|window.insert(0, y); last = window.pop()|ring.appendleft(y)|slots[i] = jnp.sin({a})|slots[i + 1] = x
|slots[-i] = y|slots[i] += x|space.gain = {n} % 2|space.at = x * space.gain|nested['inner']['w'] = x
|for name in nested['inner']: nested['inner'][name] *= 0.5|s['log'].append(x)|last = nested"""
RISKY = """LOG.append(i)|x = logged(x)|x = x * BOX.noisy|d['n'] = i|TABLE[0, 0] += 1|x = x * RATES[4 * i]
|t = 1 / (i - 6)|x = x + xs[i + 35]|assert i < 8, i|print(end='')|warnings.warn('late')|x = x + 2**(4 * i)
|x = x + jnp.ones(i + 2)[:3]|x = jnp.asarray(x, jnp.float64)|t = np.log(np.float64(i))|x = x + later()
|path[0] = x|path.pop(); path.append(x)|x = x + next(ticks)|last = lambda: x|total = total + undefined
|x = x + peek(x)|s.pop('new', None)|s[i] = x|x = x * len(view)|x = jax.lax.cond(True, reads, reads, x)
|x = jax.vmap(lambda z: body.step(1)[0] * z)(x)|slots[3 * i] = x|slots.append(x)|fields['clock'] = i
|ring.pop(); ring.append(x); x = x + sum(ring.append(y) or z for z in ring)|x = x + jnp.stack(slots)[0]
|x = x + jnp.stack(path).mean(0)|x = x * int(KNOWN[i][0])"""
EXITS = "break|continue|continue|return x, i"
HEADERS = """for i in range({trips}):|for i in range({trips}):|for i in reversed(range({trips})):
|for i in range(1, {trips}, 2):|for i, last in enumerate(xs[:{trips}]):
|for i, y in zip(range({trips}), xs):|for i, t in enumerate(RATES[:{trips}]):
|for i, last in enumerate(KNOWN[:{trips}]):|for i, c in itertools.product(range(4), range(3)):
|while (i := i + 1) < {trips}:|for i, last in zip(range({trips}), LAYERS):
|for i, last in zip(range({trips}), ticks):|for i, last in zip(range({trips}), slots):"""
INNER = """for j in range(i):|for j in range(i + 1, 9):|for j in range(5):
|for j, last in enumerate(xs[:6]):|for j in (1, 2):"""
AROUND_INNER = [  # what stands before an inner loop, in it, and after it
    ("old = x", "pass", "x, y = old, x"),
    ("old = y", "y = x", "if i % 3: y = old"),
    ("both = t, d", "t += 1; d = {**d, 'a': x}", "t, d = both"),
    ("info = {'k': x}", "last = info", "info['k'] = y"),
    ("cell = [x]", "rows.append(cell)", "if i == 7: cell[0] = y"),
    ("old = s['u']", "s['u'] = x", "s['u'], s['v'] = old, s['u']"),
    ("body.clock += 1", "ring.append(body.step(j))", "y = ring[0]"),
    ("line = [last]", "line.append(x)", "last = line"),
]
ENDINGS = """jnp.stack(out)|jnp.array(out)|sum(out)|len(out)|out[-1]|jnp.concatenate(out)
|sum((z for z in xs), out[-1])|jnp.vstack(out)|jnp.hstack(out)|jnp.column_stack(out)
|jnp.stack(out, axis=1)|out|out[::3]|jnp.array([[a * b for b in xs[:7, 0]] for a in xs[:{trips}, 1]])
|sum(jnp.sin(z) for z in xs[:{trips}])|[z * k for k, z in enumerate(xs[:{trips}]) if k % 3]
|sum((z * body.step(1) for z in xs[:{trips}]), jnp.ones_like(x))|sum((z for z in xs if s['t'] > 1), start=y)
|tuple(advanced(s, 2)['u'] + z for z in xs[:{trips}])|jnp.stack(list(z * t for z in xs[:{trips}]))
|jnp.array([(z[0], z[1] + k) for k, z in enumerate(xs)])"""

FUNCTION = """
def program(x, xs, observe):
    y, t, c, i, total, last, key = x + 1, 0.5, 1, 0, 0.0, None, jax.random.key(0)
    path, rows, numbers, back, grid, ticks = [x, y], [], [1], [], jnp.ones((4, 3)), itertools.count()
    out = [{first}]
    same, d, p, point = path, {{'a': x, 'n': 1}}, Pair(y, 2), Point(x, 1.0)
    s, body, space = {{'u': x, 'v': y, 't': 0.0, 'log': []}}, Body(y), types.SimpleNamespace(gain=2)
    alias, holder, view, fields = s, [s, {{'u': y, 't': 1}}], s.values(), vars(body)
    two, window, ring, slots = [x, y], [x, x, y], collections.deque([x, y], maxlen=3), [y] * 40
    nested = {{'inner': {{'w': x, 'b': y}}}}
    reads = lambda z, s=s: z * s['t']
    peek = jax.jit(reads)
{later}
    try:
{loop}
        return {ending}
    finally:
        observe(x, y, t, c, i, total, last, key, path, rows, numbers, back, grid, d, p, point, next(ticks))
        observe(s, alias, holder, body, vars(space), two, window, list(ring), slots, nested, x, y, last, rows)
"""


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.trips = self.random.choice([9, 12, 20, 24])
        self.risk = self.random.choice([0, 0, 0.15])
        self.reads_lists = self.random.random() < 0.4
        self.writes = self.random.choice([0, 0.4])

    def pick(self, choices, depth=0):
        options = choices.replace("\n", "").split("|")
        if not self.reads_lists:
            options = [each for each in options if "path[" not in each and "same[" not in each]
        text = self.random.choice(options)
        for hole, fill in (("{a}", self.array), ("{n}", self.number), ("{b}", self.test)):
            while hole in text:
                text = text.replace(hole, f"({fill(depth + 1)})", 1)
        return text.replace("{trips}", str(self.trips)).replace("{{", "{").replace("}}", "}")

    def array(self, depth):
        return self.pick(OPERATIONS if self.random.random() < 0.8 / depth else ARRAYS, depth)

    def number(self, depth):
        return self.pick(NUMBERS, depth)

    def test(self, depth):
        return self.pick(TESTS, depth)

    def block(self, depth):
        lines = []
        for _ in range(self.random.randint(1, 4 - depth)):
            draw = self.random.random()
            if self.random.random() < self.risk:
                lines.append(self.pick(RISKY))
            elif draw < 0.14 and depth < 2:
                lines += [f"if {self.test(0)}:", self.block(depth + 1)]
                lines += ["else:", self.block(depth + 1)] if self.random.random() < 0.4 else []
            elif draw < 0.22 and depth < 2:
                before, inside, after = self.random.choice(AROUND_INNER + [("pass",) * 3] * 4)
                lines += [before, self.pick(INNER), f"    x = jnp.sin(x + xs[j] * j); {inside}"]
                lines += [self.block(depth + 1), after]
            elif draw < 0.28:
                lines.append(f"if {self.test(0)}: {self.pick(EXITS)}")
            else:
                lines.append(self.pick(WRITES if self.random.random() < self.writes else STATEMENTS))
        return textwrap.indent("\n".join(lines), "    ")


def program_text(seed):
    """A module whose `program(x, xs, observe)` ends by giving `observe` its variables."""
    writer = _Writer(seed)
    loop = [writer.pick(HEADERS), writer.block(0), "    x = jnp.sin(x)"]
    ending = writer.pick(ENDINGS)
    loop += ["    out.append(x * 2)"] if "out" in ending else []
    loop += ["else:", "    y = -y"] if writer.random.random() < 0.2 else []
    loop = "\n".join(loop)
    if writer.random.random() < 0.1:
        loop = "for _ in range(2):\n" + textwrap.indent(loop, "    ")
    return PRELUDE + FUNCTION.format(
        loop=textwrap.indent(loop, " " * 8),
        ending=ending,
        first=writer.random.choice(["", "x"]),
        later="    later = lambda: x * t" if "later" in loop else "",
    )
