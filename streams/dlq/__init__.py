"""Operations on the dead-letter queue (DLQ): list, resend and dismiss."""
