; A hash of the elements at %count addresses, of which there is at least one. %mask has the bits of one element.
; Each is taken from its aligned word, which cannot cross into another page. No term waits for the last, so misses overlap.
define i64 @cinnpy_fingerprint(ptr %addresses, i64 %count, i64 %mask) nounwind {
entry:
  br label %step
step:
  %k = phi i64 [ 0, %entry ], [ %k.next, %step ]
  %sum = phi i64 [ 0, %entry ], [ %sum.next, %step ]
  %slot = getelementptr i64, ptr %addresses, i64 %k
  %address = load i64, ptr %slot
  %aligned = and i64 %address, -8
  %word.at = inttoptr i64 %aligned to ptr
  %word = load i64, ptr %word.at
  %bits = shl i64 %address, 3
  %shift = and i64 %bits, 56
  %shifted = lshr i64 %word, %shift
  %element = and i64 %shifted, %mask
  %salt = mul i64 %address, -7046029254386353131
  %salted = xor i64 %element, %salt
  %wide = zext i64 %salted to i128
  %product = mul i128 %wide, 13787848793156543929
  %upper = lshr i128 %product, 64
  %folded = xor i128 %product, %upper
  %term = trunc i128 %folded to i64
  %sum.next = add i64 %sum, %term
  %k.next = add i64 %k, 1
  %more = icmp slt i64 %k.next, %count
  br i1 %more, label %step, label %exit
exit:
  ret i64 %sum.next
}
