"""Installs deploy/chart on three throw-away nodes, and checks what ArtifactSets do."""

import controller_compiling
import controller_guards
import controller_outages
import controller_switching
import controller_warming
import fleet

if __name__ == "__main__":
    fleet.main(
        {
            "warming": controller_warming.warming,
            "scaling": controller_warming.scaling,
            "switching": controller_switching.switching,
            "ranks": controller_switching.ranks,
            "compiling": controller_compiling.compiling,
            "outages": controller_outages.outages,
            "two-controllers": controller_outages.two_controllers,
            "guards": controller_guards.guards,
            "dead-node": controller_switching.dead_node,
        },
        {"openvino": controller_compiling.openvino},
        # Off the node that is stopped.
        controller={
            "pollInterval": "1s",
            "maxCompileJobs": 1,
            "nodeSelector": {"kubernetes.io/hostname": "node3"},
        },
    )
