"""What batchctl is measured against."""
