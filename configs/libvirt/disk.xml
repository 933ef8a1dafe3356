<!-- A second disk, for `virsh attach-device vm0 disk.xml`. -->
<disk type="vhostuser" device="disk" snapshot="no">
  <driver name="qemu" type="raw" queues="2"/>
  <source type="unix" path="/run/ferrule/data">
    <reconnect enabled="yes" timeout="1"/>
  </source>
  <target dev="vdb" bus="virtio"/>
</disk>
