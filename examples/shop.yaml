question: What does this customer of an online shop want?
labels:
  delivery: Where a parcel is, or when it comes
  refund: Sending goods back, and getting money back
  payment: Cards, charges, invoices and vouchers
  account: Logging in, passwords and personal details
  product: Sizes, stock and how goods work
other: other
