"""What Cloud Batch's service keeps beside a job."""
