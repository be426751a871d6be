; The thread pool. pool.py describes its interface.
;
; One caller at a time owns the pool. A seat is the state of one participating thread. The caller splits the iterations
; into one contiguous share per seat, takes seat 0, and offers the job to the worker of each other seat. Each thread
; claims chunks of its own share, and then steals from the others. When no work is left the caller withdraws the offers
; that no worker accepted, so it waits only for chunks that are running.

; status, task, closure, seats, minimum chunk size, floating-point mode
%Job = type { i32, ptr, ptr, i64, i64, i64 }
; begin, end, job (null in a serial run), the seat whose share is being drained, shares not yet found empty
%Cursor = type { i64, i64, ptr, i64, i64 }
; state (0 idle, 1 offered a job, 2 running, 3 asleep), job, the share's next and end, padding, mutex, condition
%Seat = type { i32, ptr, i64, i64, [12 x i64], [8 x i64], [8 x i64] }

@cinnpy_runtime = global { ptr, ptr, ptr, ptr, i32 } { ptr @pool.parallel_for, ptr @pool.claim, ptr @heap.allocate, ptr @heap.release, i32 0 }
@pool.seats = internal global [$max_threads x %Seat] zeroinitializer, align 128
@pool.owned = internal global i32 0, align 128
@pool.workers = internal global i64 0
@pool.watches_fork = internal global i1 false

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i32 @usleep(i32)

define internal i32 @pool.parallel_for(ptr %runtime, ptr %task, ptr %closure, i64 %count) nounwind {
entry:
  %job = alloca %Job, align 64
  %wanted = call i64 @pool.acquire(ptr %runtime, i64 %count)
  %alone = icmp eq i64 %wanted, 0
  br i1 %alone, label %serial, label %deal
serial:
  %serial.status = call i32 @pool.serial(ptr %task, ptr %closure, i64 %count)
  ret i32 %serial.status
deal:
  %seats = call i64 @pool.staff(i64 %wanted)
  call void @pool.deal(ptr %job, ptr %task, ptr %closure, i64 %count, i64 %seats)
  br label %offer
offer:
  %o = phi i64 [ 1, %deal ], [ %o.next, %offer.one ]
  %offered = icmp eq i64 %o, %seats
  br i1 %offered, label %work, label %offer.one
offer.one:
  %o.seat = getelementptr %Seat, ptr @pool.seats, i64 %o
  call void @pool.offer(ptr %o.seat)
  %o.next = add i64 %o, 1
  br label %offer
work:
  call void @pool.work(ptr %job, i64 0)
  br label %collect
collect:
  %c = phi i64 [ 1, %work ], [ %c.next, %collect.one ]
  %collected = icmp eq i64 %c, %seats
  br i1 %collected, label %finish, label %collect.one
collect.one:
  %c.seat = getelementptr %Seat, ptr @pool.seats, i64 %c
  call void @pool.collect(ptr %c.seat)
  %c.next = add i64 %c, 1
  br label %collect
finish:
  %status = call i32 @pool.release(ptr %job)
  ret i32 %status
}

; How many seats a loop of %count iterations can use. Unless that is 0, the caller now owns the pool.
define internal i64 @pool.acquire(ptr %runtime, i64 %count) nounwind {
entry:
  %threads.at = getelementptr ptr, ptr %runtime, i64 4
  %threads = call i64 @pool.threads(ptr %threads.at)
  %wanted = call i64 @llvm.smin.i64(i64 %threads, i64 %count)
  %few = icmp slt i64 %wanted, 2
  br i1 %few, label %alone, label %take
take:
  %was.owned = atomicrmw xchg ptr @pool.owned, i32 1 acquire
  %contended = icmp ne i32 %was.owned, 0
  br i1 %contended, label %alone, label %owner
owner:
  ret i64 %wanted
alone:
  ret i64 0
}

define internal i32 @pool.release(ptr %job) nounwind {
  %status = load atomic i32, ptr %job monotonic, align 4
  store atomic i32 0, ptr @pool.owned release, align 4
  ret i32 %status
}

define internal i32 @pool.serial(ptr %task, ptr %closure, i64 %count) nounwind {
entry:
  %whole = alloca %Cursor
  %empty = icmp slt i64 %count, 1
  br i1 %empty, label %nothing, label %run
nothing:
  ret i32 0
run:
  %whole.0 = insertvalue %Cursor zeroinitializer, i64 %count, 1
  store %Cursor %whole.0, ptr %whole
  %status = call i32 %task(ptr %closure, ptr %whole)
  ret i32 %status
}

; Fills in %job, and gives each seat its share of the iterations.
define internal void @pool.deal(ptr %job, ptr %task, ptr %closure, i64 %count, i64 %seats) nounwind {
describe:
  %share = udiv i64 %count, %seats
  %extra = urem i64 %count, %seats
  %fraction = lshr i64 %share, 5
  %least = add i64 %fraction, 1
  %mode = call i64 @cpu.float_mode()
  %job.0 = insertvalue %Job zeroinitializer, ptr %task, 1
  %job.1 = insertvalue %Job %job.0, ptr %closure, 2
  %job.2 = insertvalue %Job %job.1, i64 %seats, 3
  %job.3 = insertvalue %Job %job.2, i64 %least, 4
  %job.4 = insertvalue %Job %job.3, i64 %mode, 5
  store %Job %job.4, ptr %job
  br label %deal
deal:
  %d = phi i64 [ 0, %describe ], [ %d.next, %deal ]
  %begin = phi i64 [ 0, %describe ], [ %end, %deal ]
  %longer = icmp ult i64 %d, %extra
  %one.more = zext i1 %longer to i64
  %length = add i64 %share, %one.more
  %end = add i64 %begin, %length
  %job.at = getelementptr %Seat, ptr @pool.seats, i64 %d, i32 1
  %next.at = getelementptr %Seat, ptr @pool.seats, i64 %d, i32 2
  %end.at = getelementptr %Seat, ptr @pool.seats, i64 %d, i32 3
  store ptr %job, ptr %job.at
  store i64 %begin, ptr %next.at
  store i64 %end, ptr %end.at
  %d.next = add i64 %d, 1
  %dealt = icmp eq i64 %d.next, %seats
  br i1 %dealt, label %done, label %deal
done:
  ret void
}

; Starts workers until there are enough for %wanted seats or the system refuses, and returns how many seats to use.
define internal i64 @pool.staff(i64 %wanted) nounwind {
entry:
  %thread = alloca i64
  br label %count
count:
  %workers = load i64, ptr @pool.workers
  %seats = add i64 %workers, 1
  %enough = icmp sge i64 %seats, %wanted
  br i1 %enough, label %done, label %prepare
prepare:
  %watching = load i1, ptr @pool.watches_fork
  br i1 %watching, label %start, label %watch
watch:
  %watch.error = call i32 @pthread_atfork(ptr null, ptr null, ptr @pool.forked, ptr null)
  %registered = icmp eq i32 %watch.error, 0
  store i1 %registered, ptr @pool.watches_fork
  br i1 %registered, label %start, label %done
start:
  %seat = getelementptr %Seat, ptr @pool.seats, i64 %seats
  %mutex = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %condition = getelementptr %Seat, ptr %seat, i64 0, i32 6
  store i32 0, ptr %seat
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  %number = inttoptr i64 %seats to ptr
  %error = call i32 @pthread_create(ptr %thread, ptr null, ptr @pool.worker, ptr %number)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %record, label %done
record:
  %handle = load i64, ptr %thread
  call i32 @pthread_detach(i64 %handle)
  store i64 %seats, ptr @pool.workers
  br label %count
done:
  %used = call i64 @llvm.smin.i64(i64 %seats, i64 %wanted)
  ret i64 %used
}

declare i32 @pthread_atfork(ptr, ptr, ptr, ptr)

; The fork handler. A child process has none of the workers, nor the thread that may have owned the pool.
define internal void @pool.forked() nounwind {
  store i64 0, ptr @pool.workers
  store i32 0, ptr @pool.owned
  ret void
}

define internal void @pool.offer(ptr %seat) nounwind {
entry:
  %state = atomicrmw xchg ptr %seat, i32 1 acq_rel
  %asleep = icmp eq i32 %state, 3
  br i1 %asleep, label %wake, label %done
wake:
  ; The worker holds the mutex from setting its state to asleep until it waits, so the signal cannot be lost.
  %mutex = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %condition = getelementptr %Seat, ptr %seat, i64 0, i32 6
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  br label %done
done:
  ret void
}

; Withdraws the offer, or waits for the worker that took it.
define internal void @pool.collect(ptr %seat) nounwind {
entry:
  cmpxchg ptr %seat, i32 1, i32 0 acquire acquire
  %soon = call i1 @pool.spin_while(ptr %seat, i32 2, i64 5000000)
  br i1 %soon, label %done, label %doze
doze:
  call i32 @usleep(i32 50)
  %state = load atomic i32, ptr %seat acquire, align 4
  %running = icmp eq i32 %state, 2
  br i1 %running, label %doze, label %done
done:
  ret void
}

define internal ptr @pool.worker(ptr %argument) nounwind {
entry:
  %number = ptrtoint ptr %argument to i64
  %seat = getelementptr %Seat, ptr @pool.seats, i64 %number
  %job.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %mutex = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %condition = getelementptr %Seat, ptr %seat, i64 0, i32 6
  br label %idle
idle:
  %offered = call i1 @pool.spin_while(ptr %seat, i32 0, i64 400000)
  br i1 %offered, label %accept, label %retire
accept:
  %exchange = cmpxchg ptr %seat, i32 1, i32 2 acquire monotonic
  %accepted = extractvalue { i32, i1 } %exchange, 1
  br i1 %accepted, label %run, label %idle
run:
  %job = load ptr, ptr %job.at
  %mode.at = getelementptr %Job, ptr %job, i64 0, i32 5
  %mode = load i64, ptr %mode.at
  call void @cpu.set_float_mode(i64 %mode)
  call void @pool.work(ptr %job, i64 %number)
  store atomic i32 0, ptr %seat release, align 4
  br label %idle
retire:
  call i32 @pthread_mutex_lock(ptr %mutex)
  cmpxchg ptr %seat, i32 0, i32 3 acq_rel monotonic
  br label %check
check:
  %state = load atomic i32, ptr %seat acquire, align 4
  %asleep = icmp eq i32 %state, 3
  br i1 %asleep, label %sleep, label %rise
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %check
rise:
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %idle
}

; Spins until the seat leaves %state, and returns false if about %patience nanoseconds pass first. After 20 us it starts
; to yield the CPU, because the thread that it waits for may be waiting for this CPU.
define internal i1 @pool.spin_while(ptr %seat, i32 %state, i64 %patience) nounwind {
entry:
  %time = alloca { i64, i64 }
  %nanoseconds.at = getelementptr i64, ptr %time, i64 1
  br label %look
look:
  %turn = phi i64 [ 1, %entry ], [ %turn.next, %again ]
  %since = phi i64 [ 0, %entry ], [ %since.next, %again ]
  %seen = load atomic i32, ptr %seat acquire, align 4
  %changed = icmp ne i32 %seen, %state
  br i1 %changed, label %done, label %relax
relax:
  call void @cpu.relax()
  %phase = and i64 %turn, 63
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %clock, label %again
clock:
  call i32 @clock_gettime(i32 0, ptr %time)
  %seconds = load i64, ptr %time
  %nanoseconds = load i64, ptr %nanoseconds.at
  %scaled = mul i64 %seconds, 1000000000
  %now = add i64 %scaled, %nanoseconds
  %first = icmp eq i64 %turn, 64
  %origin = select i1 %first, i64 %now, i64 %since
  %waited = sub i64 %now, %origin
  %long = icmp ugt i64 %waited, 20000
  br i1 %long, label %weary, label %again
weary:
  %expired = icmp ugt i64 %waited, %patience
  br i1 %expired, label %done, label %yield
yield:
  call i32 @sched_yield()
  br label %again
again:
  %since.next = phi i64 [ %since, %relax ], [ %origin, %clock ], [ %origin, %yield ]
  %turn.next = add i64 %turn, 1
  br label %look
done:
  ret i1 %changed
}

; Runs the task from the seat %number, unless there is nothing left to claim.
define internal void @pool.work(ptr %job, i64 %number) nounwind {
entry:
  %cursor = alloca %Cursor
  %fields = load %Job, ptr %job
  %task = extractvalue %Job %fields, 1
  %closure = extractvalue %Job %fields, 2
  %seats = extractvalue %Job %fields, 3
  %cursor.0 = insertvalue %Cursor zeroinitializer, ptr %job, 2
  %cursor.1 = insertvalue %Cursor %cursor.0, i64 %number, 3
  %cursor.2 = insertvalue %Cursor %cursor.1, i64 %seats, 4
  store %Cursor %cursor.2, ptr %cursor
  %claimed = call i32 @pool.claim(ptr %cursor)
  %late = icmp eq i32 %claimed, 0
  br i1 %late, label %done, label %run
run:
  %status = call i32 %task(ptr %closure, ptr %cursor)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %report, label %done
report:
  cmpxchg ptr %job, i32 0, i32 %status monotonic monotonic
  br label %done
done:
  ret void
}

; Guided scheduling: a chunk is a quarter of what is left of a share, so chunks are few and the last ones are small.
define internal i32 @pool.claim(ptr %cursor) nounwind {
entry:
  %end.out = getelementptr %Cursor, ptr %cursor, i64 0, i32 1
  %job.at = getelementptr %Cursor, ptr %cursor, i64 0, i32 2
  %number.at = getelementptr %Cursor, ptr %cursor, i64 0, i32 3
  %shares.at = getelementptr %Cursor, ptr %cursor, i64 0, i32 4
  %job = load ptr, ptr %job.at
  br label %share
share:
  %shares = load i64, ptr %shares.at
  %drained = icmp eq i64 %shares, 0
  br i1 %drained, label %none, label %look
look:
  %number = load i64, ptr %number.at
  %next.at = getelementptr %Seat, ptr @pool.seats, i64 %number, i32 2
  %end.at = getelementptr %Seat, ptr @pool.seats, i64 %number, i32 3
  %next = load atomic i64, ptr %next.at monotonic, align 8
  %end = load i64, ptr %end.at
  %left = sub i64 %end, %next
  %some = icmp sgt i64 %left, 0
  br i1 %some, label %take, label %move
take:
  %least.at = getelementptr %Job, ptr %job, i64 0, i32 4
  %least = load i64, ptr %least.at
  %quarter = lshr i64 %left, 2
  %chunk = call i64 @llvm.smax.i64(i64 %quarter, i64 %least)
  %begin = atomicrmw add ptr %next.at, i64 %chunk monotonic
  %won = icmp slt i64 %begin, %end
  br i1 %won, label %give, label %move
give:
  %reach = add i64 %begin, %chunk
  %stop = call i64 @llvm.smin.i64(i64 %reach, i64 %end)
  store i64 %begin, ptr %cursor
  store i64 %stop, ptr %end.out
  ret i32 1
move:
  %seats.at = getelementptr %Job, ptr %job, i64 0, i32 3
  %seats = load i64, ptr %seats.at
  %following = add i64 %number, 1
  %wraps = icmp eq i64 %following, %seats
  %neighbour = select i1 %wraps, i64 0, i64 %following
  %fewer = sub i64 %shares, 1
  store i64 %neighbour, ptr %number.at
  store i64 %fewer, ptr %shares.at
  br label %share
none:
  ret i32 0
}
