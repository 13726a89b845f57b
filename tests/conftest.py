import os

from hypothesis import settings

# Nothing that a test starts may leave loopback.
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "MINIO_UPDATE": "off",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
