"""Whether a model is good, weak or failed, and why. Errors are shares of the variance."""

from typing import NamedTuple

# Below this error a model is good: on fresh data it can be three times larger, and still small.
GOOD = 0.03
# An error that is nearly all noise is known more closely, so it may be this large.
GOOD_IN_NOISE = 0.07
# Multiples of the noise: an error that is nearly all noise, and one that can never have failed.
NEARLY_NOISE, NEAR_NOISE = 1.5, 2.0
# A wrong form adapts to one record, so there its misfit must be this many times smaller.
LONE = 4
# A model must cut the mean's error to this share to be any better.
BETTER = 0.9
# The share of the runs over its own data that a model may lose, to their noisy starts.
MAY_BLOW_UP = 0.05
# An error that is rounding, and as good as none.
EXACT = 1e-12

ADVICE = (
    "Check that the time, the states and the controls are named rightly and that none is missing; "
    "then try --model.hidden 1, --model.equations, or more densely sampled data."
)
WRITTEN_ADVICE = "Check the equations, or give first guesses with --model.parameters."


class Evidence(NamedTuple):
    """Attributes:
    error, mean: Of the model and of the mean, on held-out samples.
    own: Of the delivered model, on all of the data.
    settled: The same from fitted starts, or infinite if the model could have absorbed the noise.
    noise: The variance of the samples' noise.
    blown_up: The share of the runs over all of the data that blow up.
    lone: The data are one record.
    arbitrary: That record has no controls, and other models would follow it as well.
    """

    error: float
    mean: float
    own: float
    settled: float
    noise: float
    blown_up: float
    lone: bool = False
    arbitrary: bool = False


def verdict(evidence: Evidence) -> tuple[str, str]:
    """The word, and its reason in a sentence."""
    error, mean, own, settled, noise, blown_up, lone, arbitrary = evidence
    bar = max(GOOD, min(GOOD_IN_NOISE, NEARLY_NOISE * noise))
    if settled < min(BETTER, NEAR_NOISE * noise) and (
        blown_up or error > max(bar, NEAR_NOISE * noise)
    ):
        return "weak", "The model follows the data from fitted starts, but needs a long history."
    if blown_up >= MAY_BLOW_UP:
        return "failed", "The model blows up on its own data."
    # Samples that were held out can lie close to the mean, where the rest do not.
    excused = own < BETTER and error < max(GOOD, NEAR_NOISE * noise)
    if error > max(EXACT, BETTER * mean) and not excused:
        return "failed", "The model predicts no better than the mean."
    if blown_up:
        return "weak", "The model blows up on a few of its own trajectories."
    if error > bar and error < NEAR_NOISE * noise:
        return "weak", "The model follows the data, but their noise limits any forecast."
    if error > bar:
        return "weak", "The model beats the mean, but misses part of the behaviour."
    if own > (2 * bar if error < BETTER * mean else bar):
        return "weak", "The model predicts the held-out data, but misses some of the rest."
    if arbitrary:
        return "weak", "The model follows this one curve, which says little about other starts."
    if lone and error > max(GOOD / LONE, LONE * noise):
        return "weak", "The model misses more than noise, and may miss far more of another record."
    return "good", "The model predicts data that it was not fitted to."
