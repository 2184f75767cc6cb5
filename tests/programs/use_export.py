"""Solves an exported ODE with SciPy, as a user without fieldfit would. Prints what it found."""

import json
import runpy
import sys

import numpy as np
from scipy.integrate import solve_ivp

path, y0 = sys.argv[1], json.loads(sys.argv[2])
if path.endswith(".onnx"):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}

    def field(inputs):
        return session.run(None, {"inputs": inputs})[0]

elif path.endswith(".py"):
    own = runpy.run_path(path)
    metadata = {"inputs": own["STATES"] + own["CONTROLS"], "alpha": own["ALPHA"]}
    assert "torch" not in sys.modules

    def field(inputs):
        return own["rates"](0, inputs[:, :2], inputs[:, 2:])

else:
    import torch

    files = {"fieldfit.json": ""}
    module = torch.export.load(path, extra_files=files).module()
    metadata = json.loads(files["fieldfit.json"])

    def field(inputs):
        return module(torch.from_numpy(inputs)).numpy()


def rate(t, y):
    return field(np.array([[*y, np.sin(t)]]))[0]


end = solve_ivp(rate, (0, 5), y0, rtol=1e-10, atol=1e-12).y[:, -1]
assert not {"lightning_modules", "datamodules", "solvers", "lightning"} & set(sys.modules)
print(json.dumps({"end": end.tolist(), "metadata": metadata}))
