import os
import sys
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# Importable but not installed, so that the plugin takes no part in any other test.
sys.path.insert(0, str(Path(__file__).parent.parent))
