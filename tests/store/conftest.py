from tests.s3_stand_in import bucket, s3  # noqa: F401
