"""The numbers that decide what a fit tries and what it keeps. Errors are shares of the variance."""

# The share of the error, less its noise, that a richer model must cut: it extrapolates worse.
RICHER = 0.15
# The share by which a simpler model may do worse on held-out data.
SIMPLER = 0.1
# The factor allowed where validation is biased against a stage, or is part of its data.
UNSEEN_WORTH = 2.0
# Smooth residuals are worth this many independent samples, however many there are.
FEWEST_EFFECTIVE = 20

# Errors at least this white are noise, which no richer model can explain.
WHITE = 0.88
# From this whiteness on, over more than so many samples, a fitted start beats the last sample.
NOISY_HISTORY, FEWEST_TO_JUDGE = 0.6, 6
# The samples' roughness from which smoothing biases their derivatives.
NOISY = 2.5e-5
# A cutoff below this share of the Nyquist frequency means that the samples are dense.
DENSE = 0.4

# The highest degree that may approximate. Higher ones extrapolate badly, so must be exact.
USUAL_DEGREE = 3
# How many times better than its rivals a fit must be to count as exact.
EXACT = 1e3
# The most terms in a library, and whose sensitivities are taken at once.
MOST_CANDIDATES = 400
# An input whose mean is this many deviations from zero is centred before it enters a monomial.
FAR_FROM_ZERO = 20
# Errors below this may come from the sampling, so further terms must cut them by a large factor.
TINY = 1e-6
# Rounding in the normal equations hides any loss below this share of the rates' own size.
ROUNDING = 1e-13

# Above this error a polynomial is not the truth, and above the next a model misses the behaviour.
MISFIT, HOPELESS = 1e-4, 0.1
# The share of a rate that is no function of the inputs, beyond noise, from which states are sought.
HIDING = 0.03
# The share to which another structure must cut the error: each is one of many that are tried.
STRUCTURE_EARNS = 0.5

# Fewer training values than this cannot teach a network anything that a polynomial misses.
FEWEST_FOR_NETWORK = 100
# A network stops at this multiple of `--model.threshold`, since each further digit takes seconds.
NETWORK_SLACK = 100
# A fractional fit's error below which no term, and no network, is worth adding.
TERM_FLOOR, NETWORK_FLOOR = 1e-12, 1e-9
# A doubling of the samples that does not cut the error to this share is the last.
WORTH_ANOTHER = 0.8
