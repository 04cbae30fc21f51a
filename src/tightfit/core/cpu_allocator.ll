; The methods that cpu_allocator.py puts into torch's CPU allocator. They are native code because
; a kernel's threads allocate too, and may not wait for Python. That file describes the design.

%Tally = type { i64, i64, i64, i64, i64 }  ; since, live, peak, alarm, thread
%Block = type { ptr, ptr, i64, i64, i64 }  ; next in its bucket, address, size, serial, thread

@tallies = global [4096 x %Tally] zeroinitializer
@tally_count = global i64 0
@serial = global i64 0
@pending = global i64 0  ; bytes that threads have asked for, and that are not counted yet
@locked = global i32 0
@buckets = global [65536 x ptr] zeroinitializer

; Python fills these in.
@torchs_allocate = global ptr null
@torchs_free = global ptr null
@torchs_fail = global ptr null
@on_alarm = global ptr null

@origin = constant [9 x i8] c"tightfit\00"

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i64 @pthread_self()
declare ptr @PyGILState_GetThisThreadState()
declare void @PyErr_SetInterrupt()
declare i32 @__gxx_personality_v0(...)
declare ptr @__cxa_begin_catch(ptr)
declare void @__cxa_end_catch()

define internal void @lock() {
start:
  br label %try
try:
  %was_locked = atomicrmw xchg ptr @locked, i32 1 acquire
  %got_it = icmp eq i32 %was_locked, 0
  br i1 %got_it, label %done, label %wait
wait:
  call i32 @sched_yield()
  br label %try
done:
  ret void
}

define internal void @unlock() {
  store atomic i32 0, ptr @locked release, align 4
  ret void
}

; The pointer that leads to the block at this address, or else the null one that ends its bucket.
define internal ptr @link_to(ptr %address) {
start:
  %number = ptrtoint ptr %address to i64
  %mixed = mul i64 %number, -7046029254386353131
  %index = lshr i64 %mixed, 48
  %bucket = getelementptr ptr, ptr @buckets, i64 %index
  br label %follow
follow:
  %link = phi ptr [ %bucket, %start ], [ %block, %compare ]
  %block = load ptr, ptr %link
  %is_end = icmp eq ptr %block, null
  br i1 %is_end, label %done, label %compare
compare:
  %address_field = getelementptr %Block, ptr %block, i32 0, i32 1
  %its_address = load ptr, ptr %address_field
  %is_it = icmp eq ptr %its_address, %address
  br i1 %is_it, label %done, label %follow
done:
  ret ptr %link
}

; Adds `change` to each tally that was open for this thread when the block was allocated.
define internal void @count(i64 %serial, i64 %thread, i64 %change) {
start:
  %count = load i64, ptr @tally_count
  br label %test
test:
  %index = phi i64 [ 0, %start ], [ %next, %add ]
  %has_more = icmp slt i64 %index, %count
  br i1 %has_more, label %add, label %done
add:
  %since_field = getelementptr %Tally, ptr @tallies, i64 %index, i32 0
  %live_field = getelementptr %Tally, ptr @tallies, i64 %index, i32 1
  %peak_field = getelementptr %Tally, ptr @tallies, i64 %index, i32 2
  %thread_field = getelementptr %Tally, ptr @tallies, i64 %index, i32 4
  %since = load i64, ptr %since_field
  %its_thread = load i64, ptr %thread_field
  %is_newer = icmp sge i64 %serial, %since
  %takes_any = icmp eq i64 %its_thread, 0
  %is_the_same = icmp eq i64 %its_thread, %thread
  %takes_it = or i1 %takes_any, %is_the_same
  %is_its_own = and i1 %is_newer, %takes_it
  %its_change = select i1 %is_its_own, i64 %change, i64 0
  %before = load i64, ptr %live_field
  %live = add i64 %before, %its_change
  store i64 %live, ptr %live_field
  atomicrmw max ptr %peak_field, i64 %live monotonic
  %next = add i64 %index, 1
  br label %test
done:
  ret void
}

define internal i1 @passes_an_alarm(i64 %size) {
start:
  %count = load i64, ptr @tally_count
  br label %test
test:
  %index = phi i64 [ 0, %start ], [ %next, %compare ]
  %has_more = icmp slt i64 %index, %count
  br i1 %has_more, label %compare, label %done
compare:
  %live_field = getelementptr %Tally, ptr @tallies, i64 %index, i32 1
  %alarm_field = getelementptr %Tally, ptr @tallies, i64 %index, i32 3
  %live = load i64, ptr %live_field
  %alarm = load i64, ptr %alarm_field
  %wanted = add i64 %live, %size
  %passes = icmp sgt i64 %wanted, %alarm
  %next = add i64 %index, 1
  br i1 %passes, label %done, label %test
done:
  ret i1 %has_more
}

; Calls Python, unless this is one of a kernel's own threads. Python writes its answer to a slot:
; a message to throw, or null. If it writes none, Ctrl-C has ended it, which cannot be raised from
; here. So it is called again, and Ctrl-C is pressed anew for the code that called the kernel.
define internal void @tell_python(i64 %size, i64 %all_pending, i32 %has_failed) uwtable {
start:
  %slot = alloca ptr
  %thread = call ptr @PyGILState_GetThisThreadState()
  %callback = load ptr, ptr @on_alarm
  %is_pythons = icmp ne ptr %thread, null
  %is_listening = icmp ne ptr %callback, null
  %may_call = and i1 %is_pythons, %is_listening
  br i1 %may_call, label %tell, label %done
tell:
  store ptr %slot, ptr %slot
  call void %callback(i64 %size, i64 %all_pending, i32 %has_failed, ptr %slot)
  %answer = load ptr, ptr %slot
  %was_interrupted = icmp eq ptr %answer, %slot
  br i1 %was_interrupted, label %tell_again, label %read
tell_again:
  store ptr null, ptr %slot
  call void %callback(i64 %size, i64 %all_pending, i32 %has_failed, ptr %slot)
  call void @PyErr_SetInterrupt()
  br label %read
read:
  %message = load ptr, ptr %slot
  %is_refused = icmp ne ptr %message, null
  br i1 %is_refused, label %refuse, label %done
refuse:
  %fail = load ptr, ptr @torchs_fail
  call void %fail(ptr @origin, ptr @origin, i32 0, ptr %message)
  br label %done
done:
  ret void
}

; A c10::DataPtr is the address, then a unique_ptr's two words in either order, then the device.
define internal void @record(ptr %data, i64 %size) {
start:
  %address = load ptr, ptr %data
  %has_memory = icmp ne ptr %address, null
  br i1 %has_memory, label %allocate, label %done
allocate:
  %block = call ptr @malloc(i64 40)
  %has_block = icmp ne ptr %block, null
  br i1 %has_block, label %insert, label %done
insert:
  %second = getelementptr ptr, ptr %data, i64 1
  %third = getelementptr ptr, ptr %data, i64 2
  %second_word = load ptr, ptr %second
  %second_is_address = icmp eq ptr %second_word, %address
  %deleter = select i1 %second_is_address, ptr %third, ptr %second
  store ptr @release, ptr %deleter

  call void @lock()
  %serial = load i64, ptr @serial
  %next_serial = add i64 %serial, 1
  store i64 %next_serial, ptr @serial
  %with_address = insertvalue %Block zeroinitializer, ptr %address, 1
  %with_size = insertvalue %Block %with_address, i64 %size, 2
  %with_serial = insertvalue %Block %with_size, i64 %serial, 3
  %pythons_state = call ptr @PyGILState_GetThisThreadState()
  %is_a_kernels = icmp eq ptr %pythons_state, null
  %this_thread = call i64 @pthread_self()
  %thread = select i1 %is_a_kernels, i64 1, i64 %this_thread  ; 1 is KERNELS_THREADS
  %fields = insertvalue %Block %with_serial, i64 %thread, 4
  store %Block %fields, ptr %block
  %link = call ptr @link_to(ptr %address)
  store ptr %block, ptr %link
  call void @count(i64 %serial, i64 %thread, i64 %size)
  call void @unlock()
  br label %done
done:
  ret void
}

define void @allocate(ptr sret([4 x i64]) %data, ptr %this, i64 %size) uwtable
    personality ptr @__gxx_personality_v0 {
start:
  %torchs = load ptr, ptr @torchs_allocate
  %others = atomicrmw add ptr @pending, i64 %size seq_cst
  %all_pending = add i64 %others, %size
  %passes = call i1 @passes_an_alarm(i64 %all_pending)
  br i1 %passes, label %alarm, label %try
alarm:
  invoke void @tell_python(i64 %size, i64 %all_pending, i32 0) to label %try unwind label %give_up
try:
  invoke void %torchs(ptr sret([4 x i64]) %data, ptr %this, i64 %size)
      to label %done unwind label %recover
recover:
  %caught = landingpad { ptr, i32 } catch ptr null
  %exception = extractvalue { ptr, i32 } %caught, 0
  call ptr @__cxa_begin_catch(ptr %exception)
  call void @__cxa_end_catch()
  invoke void @tell_python(i64 %size, i64 %all_pending, i32 1)
      to label %try_again unwind label %give_up
try_again:
  invoke void %torchs(ptr sret([4 x i64]) %data, ptr %this, i64 %size)
      to label %done unwind label %give_up
give_up:
  %passing = landingpad { ptr, i32 } cleanup
  atomicrmw sub ptr @pending, i64 %size seq_cst
  resume { ptr, i32 } %passing
done:
  call void @record(ptr %data, i64 %size)
  atomicrmw sub ptr @pending, i64 %size seq_cst
  ret void
}

; oneDNN also hands it blocks that are older than this code.
define void @release(ptr %address) uwtable {
start:
  call void @lock()
  %link = call ptr @link_to(ptr %address)
  %block = load ptr, ptr %link
  %is_known = icmp ne ptr %block, null
  br i1 %is_known, label %remove, label %done
remove:
  %fields = load %Block, ptr %block
  %following = extractvalue %Block %fields, 0
  %size = extractvalue %Block %fields, 2
  %serial = extractvalue %Block %fields, 3
  %thread = extractvalue %Block %fields, 4
  store ptr %following, ptr %link
  %change = sub i64 0, %size
  call void @count(i64 %serial, i64 %thread, i64 %change)
  br label %done
done:
  call void @unlock()
  call void @free(ptr %block)
  %torchs = load ptr, ptr @torchs_free
  call void %torchs(ptr %address)
  ret void
}

define ptr @raw_deleter(ptr %this) {
  ret ptr @release
}

; -1 if no block is known at this address.
define i64 @serial_of(ptr %address) {
start:
  call void @lock()
  %link = call ptr @link_to(ptr %address)
  %block = load ptr, ptr %link
  %is_known = icmp ne ptr %block, null
  br i1 %is_known, label %read, label %done
read:
  %serial_field = getelementptr %Block, ptr %block, i32 0, i32 3
  %its_serial = load i64, ptr %serial_field
  br label %done
done:
  %serial = phi i64 [ -1, %start ], [ %its_serial, %read ]
  call void @unlock()
  ret i64 %serial
}

define void @open_tally(ptr %tally, i64 %alarm, i64 %thread) {
  call void @lock()
  %serial = load i64, ptr @serial
  %with_since = insertvalue %Tally zeroinitializer, i64 %serial, 0
  %with_alarm = insertvalue %Tally %with_since, i64 %alarm, 3
  %fields = insertvalue %Tally %with_alarm, i64 %thread, 4
  store %Tally %fields, ptr %tally
  call void @unlock()
  ret void
}
