"""Plans conv_general.cu, which takes every convolution that has no pool."""

from gpupool.cuda.plan.launch import Context, Launch, constants, flatten, type_name
from gpupool.cuda.plan.steps import C, ConvStep
from gpupool.cuda.plan.team import THREADS, shares, team_of, wanted_workers
from gpupool.cuda.plan.transform import activation_code
from gpupool.problem import BORDERS


def plan(step: ConvStep, context: Context) -> list[Launch]:
    problem, x, y = step.problem, step.x, step.y
    team = team_of(wanted_workers(y.size, step.group_channels * problem.taps, context.gpu))
    return [
        Launch(
            "conv_general.cu",
            "convolve",
            constants(
                INPUT=type_name(x.dtype),
                OUTPUT=type_name(y.dtype),
                VALUE=type_name(step.accumulator),
                INTERPOLATE=problem.interpolate,
                THREADS=THREADS,
            ),
            (team.blocks(y.size),),
            THREADS,
            (x, step.weight, step.bias, y),
            flatten(
                team,
                (y.size, y.shape[C], step.group_filters, step.group_channels, step.channels_last),
                (BORDERS.index(problem.border), activation_code(problem.activation)),
                shares(team.lanes, step.weight.shape[2:]),
                problem.axes,
                (x.steps, step.weight.steps, step.bias.steps if step.bias else 0, y.steps),
            ),
            summary=f"general kernel, {team.lanes} threads to a window",
        )
    ]
