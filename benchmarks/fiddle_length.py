"""Generated code with and without the old config: python benchmarks/fiddle_length.py"""

import fiddle as fdl
from jax.sharding import PartitionSpec as P

from meshift.fiddler import _generate, strip_sharding


def linear(spec=None):
    return spec


def block(query, key, value, out, up, gate, down):
    return query, key, value, out, up, gate, down


def model(embedding, layer, head):
    return embedding, layer, head


def main():
    columns, rows = P("fsdp", "tensor"), P("tensor", "fsdp")
    layers = (fdl.Config(linear, spec) for spec in [*[columns] * 3, rows, *[columns] * 2, rows])
    ends = [fdl.Config(linear, spec) for spec in (rows, columns)]
    config = fdl.Config(model, ends[0], fdl.Config(block, *layers), ends[1])
    for label, knowing_old in (("with", True), ("without", False)):
        source = _generate(strip_sharding(config), config, "shard_model_config", knowing_old)
        statements = sum(line.startswith(" ") for line in source.splitlines())
        print(f"9 specs, {label} the old config: {statements} statements, {len(source)} characters")


if __name__ == "__main__":
    main()
