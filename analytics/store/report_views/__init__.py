"""SQL for the report's metrics, shared by the store's `report_*` views and `turnout report`."""
