"""The list of jobs. Each has a table in the manual, between `<!-- bench NAME -->` and `<!-- end -->`."""

from typing import NamedTuple

BOTH = ("torch", "tensorflow")
TORCH = ("torch",)
NO_FRAMEWORK = (None,)


class Job(NamedTuple):
    function: str
    """As `module:name` under this package. It takes a `harness.Run` and yields `harness.Row`s."""
    backends: tuple[str | None, ...] = BOTH
    """The function runs once for each, in a process of its own."""


SPEED = {
    "R1": Job("speed.rates:sandwich"),
    "R2": Job("speed.rates:steps", TORCH),
    "R3": Job("speed.rates:whole_adult"),
    "R4": Job("speed.trees:with_assurance", NO_FRAMEWORK),
    "R5": Job("speed.trees:without_assurance", NO_FRAMEWORK),
    "R6": Job("speed.audit:million_decisions", NO_FRAMEWORK),
    "R7": Job("speed.serving:one_row", NO_FRAMEWORK),
    "N1": Job("speed.nodes:dense_qps"),
    "N2": Job("speed.nodes:own_node"),
    "N3": Job("speed.nodes:gallery"),
    "N4": Job("speed.convex:quadratic_programs"),
    "N5": Job("speed.convex:other_cones"),
    "N6": Job("speed.decisions:epochs"),
    "N7": Job("speed.geometry:vision_layers"),
    "F1": Job("speed.flows:steps"),
    "F2": Job("speed.flows:whole_xor"),
    "F3": Job("speed.flows:predictions"),
    "F4": Job("speed.diglm:whole_fits"),
    "G1": Job("speed.glm:from_arrays", NO_FRAMEWORK),
    "G2": Job("speed.glm:motor_claims", NO_FRAMEWORK),
    "first-use": Job("speed.first_use:first_calls"),
    "commands": Job("speed.commands:whole_commands", NO_FRAMEWORK),
    "scaling": Job("speed.scaling:ten_times"),
    "memory": Job("speed.memory:beyond_memory"),
}
QUALITY = {
    "Q1": Job("quality.classifiers:two_requirements", NO_FRAMEWORK),
    "Q2": Job("quality.assurance:stated_chances", NO_FRAMEWORK),
    "Q3": Job("quality.classifiers:parity", NO_FRAMEWORK),
    "Q4": Job("quality.certificates:power_and_cost", NO_FRAMEWORK),
    "coverage": Job("quality.certificates:false_certificates", NO_FRAMEWORK),
    "alarms": Job("quality.alarms:simulated_histories", NO_FRAMEWORK),
    "Q5": Job("quality.maros_meszaros:solved_problems", NO_FRAMEWORK),
    "Q6": Job("quality.decisions:regret"),
    "Q7": Job("quality.prediction:beside_trees"),
    "Q8": Job("quality.intervals:coverage"),
    "Q9": Job("quality.samples:detection"),
    "published": Job("quality.published:reference_problems"),
}
JOBS = SPEED | QUALITY
