"""Order a network's layers so that scans which do not depend on each other share a launch.

fw.0  fw.1  bw.0  bw.1  join    ->    (fw.0, bw.0)  (fw.1, bw.1)  join
"""

from collections import defaultdict

from rnnc.ir.network import Layer, Network, Scan

Stage = Layer | tuple[Scan, ...]


def pair_directions(network: Network) -> list[Stage]:
    depth: dict[Layer, int] = {network.input: 0}
    scans: dict[int, list[Scan]] = defaultdict(list)
    others: dict[int, list[Layer]] = defaultdict(list)
    for layer in network.layers:
        depth[layer] = max(depth[source] for source in layer.sources)
        if isinstance(layer, Scan):
            depth[layer] += 1
            scans[depth[layer]].append(layer)
        else:
            others[depth[layer]].append(layer)
    stages: list[Stage] = [*others[0]]
    for level in sorted(scans):
        stages += [tuple(scans[level]), *others[level]]
    return stages


def scan_groups(network: Network) -> list[tuple[Scan, ...]]:
    return [stage for stage in pair_directions(network) if isinstance(stage, tuple)]
