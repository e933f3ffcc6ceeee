# The public names. Type checkers read this file, and so does `lazy_loader` when the package is imported.

from . import lightning as lightning
from .bundle.workflow import GuardedWorkflow as GuardedWorkflow
from .data.guarded_dataset import GuardedDataset as GuardedDataset
from .errors import BadVolumeError as BadVolumeError
from .errors import NanGuardError as NanGuardError
from .errors import TrainingStopped as TrainingStopped
from .handlers.events import NanGuardEvents as NanGuardEvents
from .handlers.nan_guard import NanGuard as NanGuard
from .handlers.nan_guard import SafeTerminateOnNan as SafeTerminateOnNan
from .handlers.safe_writer import SafeWriter as SafeWriter
from .handlers.score import finite_score as finite_score
from .incidents.records import Incident as Incident
from .inferers.guarded_inferer import GuardedInferer as GuardedInferer
from .loops.reproduce import replay_incident as replay_incident
from .loops.step_guard import StepGuard as StepGuard
from .loops.unedited import guard_training as guard_training
from .scan.api import scan_dataset as scan_dataset
from .scan.result import ScanResult as ScanResult
from .transforms.check_volume import CheckVolume as CheckVolume
from .transforms.check_volume import CheckVolumeD as CheckVolumeD
from .transforms.check_volume import CheckVolumed as CheckVolumed
from .transforms.check_volume import CheckVolumeDict as CheckVolumeDict
from .transforms.fill_non_finite import FillNonFinite as FillNonFinite
from .transforms.fill_non_finite import FillNonFiniteD as FillNonFiniteD
from .transforms.fill_non_finite import FillNonFinited as FillNonFinited
from .transforms.fill_non_finite import FillNonFiniteDict as FillNonFiniteDict
from .transforms.flag_zero_input import FlagZeroInput as FlagZeroInput
from .transforms.flag_zero_input import FlagZeroInputD as FlagZeroInputD
from .transforms.flag_zero_input import FlagZeroInputd as FlagZeroInputd
from .transforms.flag_zero_input import FlagZeroInputDict as FlagZeroInputDict
from .transforms.tracing import trace_transforms as trace_transforms
from .transforms.volume_stats import VolumeStatsd as VolumeStatsd

__version__: str
