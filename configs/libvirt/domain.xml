<!-- A guest on the packaged service's disk vm0. `ferrulectl xml` prints one for your own disks. -->
<domain type="kvm">
  <name>vm0</name>
  <memory unit="GiB">4</memory>
  <vcpu>2</vcpu>
  <!-- The server reads and writes the guest's memory, so that must be shared. -->
  <memoryBacking>
    <source type="memfd"/>
    <access mode="shared"/>
  </memoryBacking>
  <os>
    <type arch="x86_64" machine="q35">hvm</type>
  </os>
  <features>
    <acpi/>
  </features>
  <cpu mode="host-model"/>
  <devices>
    <disk type="vhostuser" device="disk" snapshot="no">
      <driver name="qemu" type="raw"/>
      <source type="unix" path="/run/ferrule/vm0">
        <!-- Without this, the guest hangs after the server restarts. -->
        <reconnect enabled="yes" timeout="1"/>
      </source>
      <target dev="vda" bus="virtio"/>
    </disk>
    <!-- With no display, GRUB's video drivers hang the boot. -->
    <video>
      <model type="vga"/>
    </video>
    <console type="pty"/>
    <!-- For the guest's agent, which freezes its file systems for snapshots and backups. -->
    <channel type="unix">
      <target type="virtio" name="org.qemu.guest_agent.0"/>
    </channel>
    <!-- A balloon corrupts reads from PCIe and RDMA disks. libvirt adds one unless told not to. -->
    <memballoon model="none"/>
  </devices>
</domain>
