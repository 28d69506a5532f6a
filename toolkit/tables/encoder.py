from karush.toolkit.tables import TableEncoder as TableEncoder  # ALIAS
