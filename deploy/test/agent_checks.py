#!/usr/bin/env -S python3 -B
"""Installs deploy/chart on three real nodes, and checks what pods get from the node agent."""

import agent_access
import agent_delivery
import agent_failures
import fleet

SCENARIOS: dict[str, fleet.Scenario] = {
    "firmwares": agent_delivery.firmwares,
    "sharing": agent_delivery.sharing,
    "memory": agent_delivery.memory,
    "slow": agent_failures.slow,
    "restart": agent_failures.restart,
    "reboot": agent_failures.reboot,
    "access": agent_access.access,
    "trust": agent_access.trust,
    "space": agent_failures.space,
    "chart": agent_delivery.chart,
}

if __name__ == "__main__":
    fleet.main(SCENARIOS, {"engine": agent_delivery.engine}, controller={"enabled": False})
