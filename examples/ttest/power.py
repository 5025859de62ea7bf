"""How often does a t-test find a shift of a given size?"""

import numpy as np
from scipy import stats


def trial(n, shift, rep, seed):
    rng = np.random.default_rng(seed)
    test = stats.ttest_ind(rng.normal(0, 1, n), rng.normal(shift, 1, n))
    return {"p": test.pvalue, "found": int(test.pvalue < 0.05)}
