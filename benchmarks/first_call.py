"""What a new process waits for: imports, and compiling the kernels or reading them from Numba's cache.

python benchmarks/first_call.py
"""

import os
import subprocess
import sys
import tempfile

from timing import header, prepare, row

CALLS = {
    "`GaussianMixture.fit`": "ppl.GaussianMixture(2).fit(ppl.datasets.load_faithful())",
    "`Mixture.fit`, with gaps": "ppl.Mixture(3).fit(ppl.datasets.load_penguins())",
    "`FactorAnalysis.fit`": "ppl.FactorAnalysis(3).fit(ppl.datasets.load_abilities())",
    "`HMM.fit`": "ppl.HMM(2, 'poisson').fit(ppl.datasets.load_earthquakes())",
    "`MarkovChain.fit`": "ppl.MarkovChain(3).fit('abracadabra' * 9)",
    "`BayesianNetwork.fit` and `query`": "ppl.BayesianNetwork().fit(ppl.datasets.load_election().iloc[:, :4]).query()",
    "`NADE.fit`, 5 epochs": "ppl.NADE(max_iter=5, tol=0).fit(ppl.datasets.load_election().iloc[:, :4])",
    "`VAE.fit`, 5 epochs": "ppl.VAE(max_iter=5, tol=0).fit(ppl.datasets.load_penguins())",
}
PROGRAM = """
import time
marks = [time.perf_counter()]
import ppl_models as ppl
ppl.Mixture
for _ in range(2):
    marks.append(time.perf_counter())
    {}
marks.append(time.perf_counter())
print(*(b - a for a, b in zip(marks, marks[1:])))
"""


def seconds(call, cache):
    command, environment = [sys.executable, "-c", PROGRAM.format(call)], os.environ | {"NUMBA_CACHE_DIR": cache}
    output = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    return [f"{float(part):.2f}" for part in output.split()]


if __name__ == "__main__":
    prepare()
    header("Call", "First ever, s", "Imports", "First in a later process", "Second")
    for name, call in CALLS.items():
        with tempfile.TemporaryDirectory() as cache:
            row(name, seconds(call, cache)[1], *seconds(call, cache))
