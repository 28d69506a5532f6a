"""Problems and tables that several jobs share."""
