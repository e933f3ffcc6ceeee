"""Writes output folders as a guard does."""

import dataclasses

from monai_nanguard.incidents.files import OutputFolder
from monai_nanguard.incidents.records import Incident, Point, Sample, Tally

ADVICE = "Put FillNonFinited right after LoadImaged."


def incident(iteration=7, name="case_017.nii.gz", run="1", evidence=(), **changes):
    seen = {"run": run, "symptom": "the loss is NaN", "finding": "The batch holds 6 NaN.", **dict(evidence)}
    plain = Incident(iteration, 1, 0, "skipped", False, "bad_input", None, (Sample(0, name),), seen, ADVICE)
    return dataclasses.replace(plain, **changes)


def write_run(folder, incidents=(), steps=100, run="1", **counts):
    output = OutputFolder(folder)
    for item in incidents:
        output.add_incident(item, item.rank)
    if steps or counts:
        points = [Point(step, 1 / step, 2.0, None) for step in range(1, steps + 1)]
        output.add_history(
            run, points, Tally(**{"steps": steps, "bad_steps": len(incidents) if steps else 0, **counts})
        )


def write_batch(folder, *tensors, iteration=7):
    fields = [{"key": f"field{n}", "sample": 0, "role": "input", "tensor": tensor} for n, tensor in enumerate(tensors)]
    content = {"iteration": iteration, "batch": {}, "names": ["case_017.nii.gz"], "fields": fields}
    name = OutputFolder(folder).save(f"batches/{iteration}.pt", content)
    write_run(folder, [incident(iteration, evidence={"batch_file": name})])
    return folder / name
