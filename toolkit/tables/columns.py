from karush.toolkit.tables import Category as Category  # ALIAS
from karush.toolkit.tables import Quantity as Quantity  # ALIAS
