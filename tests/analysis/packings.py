"""Random packed cells, each beside the tangle that writes it out by hand.

A narrow value is in H. A wide one is two of those, end to end in Z or stacked along G.
"""

from itertools import count


class Packing:
    def __init__(self, rng, stacked):
        self.rng, self.stacked, self.fresh = rng, stacked, count()
        self.wide_space = "(G, H)" if stacked else "Z"
        self.lines, self.outputs, self.tangle = [], [], {}
        self.states = [f"v{i}" for i in range(rng.randint(1, 3))]
        self.narrows, self.wides, self.products = [], [], 0
        for name in self.states:
            text, self.tangle[name] = self.narrow(rng.randint(1, 3))
            self.lines.append(f"{name} = {text}")
            self.outputs.append(f"{name}: H")
            self.narrows.append(name)

    def source(self):
        sizes = "size G = 2\nsize Z = 2 * H"
        return "\n".join([f"cell Packed(x: H) -> {', '.join(self.outputs)}", sizes, *self.lines])

    def matrix(self, source, target):
        name = f"M{next(self.fresh)}"
        self.lines.append(f"param {name}: {source} -> {target}")
        return name

    def operator(self):
        """Brute force tries every gate, so there are only a few products."""
        self.products += 1
        return self.rng.choice("+*") if self.products < 5 else "+"

    def narrow(self, depth):
        """Some text, and its term."""
        match self.rng.choice("lpppmo" if depth else "l"):
            case "p":
                (name, halves), half = self.named(depth - 1), self.rng.randrange(2)
                if self.stacked:
                    return f"at({name}, G, {half})", halves[half]
                piece = f"p{next(self.fresh)}"
                self.lines.append(
                    f"{', '.join([piece, '_'][:: 1 - 2 * half])} = split({name}, H, H)"
                )
                return piece, halves[half]
            case "m":
                (name, halves), matrix = self.named(depth - 1), self.matrix(self.wide_space, "H")
                return f"({matrix} @ {name})", row(matrix, halves)
            case "o":
                op, (a, left), (b, right) = self.operator(), *map(self.narrow, [depth - 1] * 2)
                return f"({a} {op} {b})", (op, left, right)
        state = self.rng.choice(self.states)
        now = [(name, ("now", name)) for name in self.narrows]
        return self.rng.choice([("x", ("x",)), (f"{state}[t-1]", ("past", state, 1)), *now])

    def named(self, depth):
        """The name of a wide equation, and the terms that read its halves."""
        if self.wides and self.rng.random() < 0.4:
            name = self.rng.choice(self.wides)
        else:
            (text, halves), name = self.wide(depth), f"w{next(self.fresh)}"
            self.lines.append(f"{name} = {text}")
            self.outputs.append(f"{name}: {self.wide_space}")
            self.tangle |= {f"{name}_{i}": half for i, half in enumerate(halves)}
            self.wides.append(name)
        return name, [("now", f"{name}_{i}") for i in range(2)]

    def wide(self, depth):
        match self.rng.choice("jjmmot" if depth > 0 else "j"):
            case "m":
                name, halves = self.named(depth - 1)
                matrix = self.matrix(self.wide_space, self.wide_space)
                return f"({matrix} @ {name})", [row(f"{matrix}_{i}", halves) for i in range(2)]
            case "o":
                op, (a, left), (b, right) = self.operator(), *map(self.named, [depth - 1] * 2)
                return f"({a} {op} {b})", [(op, *pair) for pair in zip(left, right, strict=True)]
            case "t":
                text, halves = self.wide(depth - 1)
                return f"tanh({text})", [("tanh", half) for half in halves]
        (a, left), (b, right) = (self.narrow(max(depth - 1, 0)) for _ in range(2))
        name = f"j{next(self.fresh)}"
        self.lines.append(f"{name}: Z = [{a}, {b}]")
        return f"reshape({name}, Z -> (G, H))" if self.stacked else name, [left, right]


def row(matrix, halves):
    return "+", *(("@", f"{matrix}_{i}", False, half) for i, half in enumerate(halves))
